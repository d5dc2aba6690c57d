"""Sets a model up for packed steps, and proves that they give transformers' logits."""

from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from deployments.config import MEGABYTE, ModelSettings
from deployments.engine import self_check
from deployments.engine.kv_cache.allocator import PageAllocator
from deployments.engine.kv_cache.sizing import pool_tokens, remembered_tokens
from deployments.engine.kv_cache.storage import KVCache
from deployments.engine.runner import Runner, Unbatchable
from deployments.engine.scheduler import Scheduler
from deployments.engine.sequence import Chunk
from deployments.protocol.errors import LoadFailed

_SNAPSHOT_BYTES = 512 * MEGABYTE
_MAX_SNAPSHOTS = 256


@dataclass(frozen=True)
class Batching:
    runner: Runner
    scheduler: Scheduler
    context: int  # the longest sequence that the model allows and the pool holds
    max_length: int  # a sequence that grows beyond this is handed to `generate`


def start_batching(runner: Runner, settings: ModelSettings, context: int, gpu_share: float) -> Batching:
    """Raises Unbatchable, with the model unchanged, if packed steps do not work on it."""
    on_cpu = runner.device.type == "cpu"
    page_size = settings.page_size or (16 if on_cpu else 256)
    reserved = self_check.reserved_pages(page_size)
    sequence = self_check.sample_sequences(runner, page_size)[0]
    try:
        shapes = runner.profile_kv_specs(sequence)
        runner.pool = KVCache.allocate(shapes, reserved, page_size)
        logits = self_check.packed_logits(runner)
        if not self_check.agree(logits, self_check.reference(runner), runner.dtype):
            raise Unbatchable("packed steps do not give the logits of its own forward pass")
    except (Unbatchable, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Unbatchable(f"a packed step fails on it ({type(error).__name__}: {error})") from error

    snapshots, state_bytes = None, 0
    if runner.stateful:
        runner.run([Chunk(sequence, 0, 1)])
        state_bytes = sum(tensor.nbytes for tensor in tree_leaves(sequence.state))
        snapshots = min(max(_SNAPSHOT_BYTES // state_bytes, 2), _MAX_SNAPSHOTS)
    # A step holds each running sequence's old state and its new one.
    states = state_bytes * (2 * settings.max_batch + (snapshots or 0))
    sides = 2 if sequence.source else 1  # a source has pages of its own
    pages = pool_tokens(shapes, settings.cache_mb, gpu_share, states) // page_size
    if settings.cache_mb is None:
        pages = min(pages, 4 * sides * settings.max_batch * -(-context // page_size))
    if pages < sides:
        raise LoadFailed("no memory is left for keys and values: raise `cache_mb` or `gpus`, or lower `max_batch`")
    runner.pool = KVCache.allocate(shapes, reserved + pages, page_size)
    keep = None
    if on_cpu and settings.cache_mb is None:  # or old prefixes would in time claim the whole pool's memory
        keep = remembered_tokens(shapes, runner.model.get_memory_footprint()) // page_size
    scheduler = Scheduler(
        PageAllocator(range(reserved, reserved + pages), page_size, keep),
        max_batch=settings.max_batch,
        step_tokens=settings.step_tokens or (256 if on_cpu else 4096),
        snapshots=snapshots,
    )
    context = min(context, pages // sides * page_size)
    return Batching(runner, scheduler, context, min(context, _steady_length(runner) or context))


def _steady_length(runner: Runner) -> int | None:
    """Longrope changes every token's rotation once the row's largest position passes this, its neighbours' too."""
    rope = getattr(runner.config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            return each["original_max_position_embeddings"]
    return None
