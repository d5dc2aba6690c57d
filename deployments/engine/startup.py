"""Builds the batched engine for a model: proves that packed steps give transformers' logits, and sizes the cache."""

from functools import partial

import torch

from deployments.config import MEGABYTE, ModelSettings
from deployments.engine import self_check
from deployments.engine.architecture import Architecture
from deployments.engine.batched import BatchedEngine
from deployments.engine.failures import Unbatchable
from deployments.engine.kv_cache.allocator import PageAllocator
from deployments.engine.kv_cache.sizing import cache_tokens, remembered_tokens
from deployments.engine.kv_cache.storage import CacheSpec, KVCache
from deployments.engine.runner import ModelRunner
from deployments.engine.scheduler import Scheduler
from deployments.protocol.errors import LoadFailed

_SNAPSHOT_BYTES = 512 * MEGABYTE
_MAX_SNAPSHOTS = 256


def step_tokens(settings: ModelSettings, device: torch.device) -> int:
    return settings.step_tokens or (256 if device.type == "cpu" else 4096)


def start_batched_engine(
    architecture: Architecture, settings: ModelSettings, context: int, vocab_size: int, gpu_share: float
) -> BatchedEngine:
    """Raises Unbatchable if packed steps do not work on the model, which `generate` can then still run."""
    on_cpu = architecture.device.type == "cpu"
    page_size = settings.page_size or (16 if on_cpu else 256)
    budget = step_tokens(settings, architecture.device)
    reserved = self_check.reserved_pages(page_size)
    make_runner = partial(ModelRunner, architecture, vocab_size=vocab_size, step_tokens=budget)
    try:
        spec = self_check.probe_cache_spec(architecture)
        cache = KVCache.allocate(spec, reserved, page_size, self_check.RESERVED_SLOTS)
        runner = make_runner(spec, cache, num_slots=self_check.RESERVED_SLOTS, max_pages=reserved)
        logits = self_check.packed_logits(runner, runner.executor)
        if not self_check.agree(logits, self_check.reference_logits(architecture), architecture.dtype):
            raise Unbatchable("packed steps do not give the logits of its own forward pass")
    except (Unbatchable, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Unbatchable(f"a packed step fails on it ({type(error).__name__}: {error})") from error

    slots = range(self_check.RESERVED_SLOTS, self_check.RESERVED_SLOTS + settings.max_batch)
    snapshots = range(slots.stop, slots.stop + _num_snapshots(spec))
    sides = 2 if architecture.model.config.is_encoder_decoder else 1  # a source has pages of its own
    pages = cache_tokens(spec.attention, settings.cache_mb, gpu_share, spec.slot_bytes * snapshots.stop) // page_size
    if settings.cache_mb is None:
        pages = min(pages, 4 * sides * settings.max_batch * -(-context // page_size))
    if pages < sides:
        raise LoadFailed("no memory is left for keys and values: raise `cache_mb` or `gpus`, or lower `max_batch`")
    keep = None
    if on_cpu and settings.cache_mb is None:  # or old prefixes would in time claim the whole cache's memory
        keep = remembered_tokens(spec.attention, architecture.model.get_memory_footprint()) // page_size
    context = min(context, pages // sides * page_size)
    max_length = min(context, _longrope_length(architecture) or context)
    scheduler = Scheduler(
        PageAllocator(range(reserved, reserved + pages), page_size, keep),
        slots,
        step_tokens=budget,
        snapshot_slots=snapshots or None,
        max_length=max_length,
    )
    cache = KVCache.allocate(spec, reserved + pages, page_size, snapshots.stop)
    runner = make_runner(spec, cache, num_slots=slots.stop, max_pages=max(-(-context // page_size), reserved))
    return BatchedEngine(scheduler, runner, context, max_length)


def _num_snapshots(spec: CacheSpec) -> int:
    return min(max(_SNAPSHOT_BYTES // spec.slot_bytes, 2), _MAX_SNAPSHOTS) if spec.slot_bytes else 0


def _longrope_length(architecture: Architecture) -> int | None:
    """Once any position in a row passes this, longrope rotates all its tokens differently, other requests' too."""
    rope = getattr(architecture.config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            return each["original_max_position_embeddings"]
    return None
