"""Builds the batched engine for a model: proves that packed steps give transformers' logits, and sizes the cache."""

from contextlib import nullcontext

import torch

from deployments.config import ModelSettings
from deployments.engine.architecture import Architecture
from deployments.engine.batched import BatchedEngine
from deployments.engine.cpu.packing import unpacked_bytes
from deployments.engine.cuda.adapter_setup import set_up_adapters
from deployments.engine.cuda.device import Gpu
from deployments.engine.cuda.fusion import compiling
from deployments.engine.cuda.memory import MEASURED_PROMPT, plan_memory
from deployments.engine.cuda.setup import GpuSetup
from deployments.engine.failures import Unbatchable
from deployments.engine.kv_cache.allocator import PageAllocator
from deployments.engine.kv_cache.sizing import Spare, cache_tokens, num_backups, num_snapshots, remembered_tokens
from deployments.engine.kv_cache.storage import CacheSpec, KVCache
from deployments.engine.runner import ModelRunner
from deployments.engine.sampling.sampler import Sampler
from deployments.engine.scheduler import Scheduler
from deployments.engine.self_check import RESERVED_SLOTS, SelfCheck
from deployments.engine.speculation.setup import build_speculator
from deployments.protocol.errors import LoadFailed

_PAGE_SIZE = 16
_KERNEL_CHECK_TOKENS = 320  # enough for several tiles and splits in each of the GPU's kernels


def step_tokens(settings: ModelSettings, gpu: Gpu | None) -> int:
    """A step with prompts is a pause in every stream, so a CPU with few cores takes fewer of their tokens."""
    return settings.step_tokens or (4096 if gpu else 256 if torch.get_num_threads() >= 4 else 128)


def start_batched_engine(
    architecture: Architecture,
    settings: ModelSettings,
    context: int,
    vocab_size: int,
    gpu: Gpu | None,
    draft: BatchedEngine | None = None,
) -> BatchedEngine:
    """Raises Unbatchable if packed steps do not work on the model, which `generate` can then still run.

    On a GPU the engine comes with its fast paths. The CPU's are brought in later, by a Tuner.
    """
    page_size, budget = settings.page_size or _PAGE_SIZE, step_tokens(settings, gpu)
    check = SelfCheck(architecture, page_size)
    trial_check = SelfCheck(architecture, page_size, min(context // 2, _KERNEL_CHECK_TOKENS)) if gpu else check
    num_slots = RESERVED_SLOTS + settings.max_batch
    # A function is compiled for one mode of autograd, so the GPU's set-up runs in that of the engine's thread.
    with torch.inference_mode() if gpu else nullcontext():
        trial = _checked_runner(architecture, trial_check, page_size, vocab_size)
        spec, setup, memory, spare = trial.spec, None, None, None
        if gpu and settings.compile:
            setup = GpuSetup(gpu, trial_check, trial)
            setup.choose_kernels(vocab_size)
        sampler = setup.sampler if setup else Sampler
        if gpu:
            sampler_bytes = sampler(num_slots, vocab_size, architecture.device).peak_bytes(settings.max_batch)
            longest = min(context, architecture.max_length or context)
            with compiling():
                memory = plan_memory(gpu, trial, settings, longest, budget, sampler_bytes)
            budget, spare = memory.step_tokens, memory.spare

        snapshots = range(num_slots, num_slots + num_snapshots(spec, settings.max_batch, spare))
        speculates = settings.speculation != "off"
        backups = range(snapshots.stop, snapshots.stop + speculates * num_backups(spec, settings.max_batch, spare))
        extra_slots = len(snapshots) + len(backups)
        pages = _allocator(architecture, spec, settings, check, context, extra_slots, spare)
        context = min(context, pages.total // _sides(architecture) * page_size)
        max_length = min(context, architecture.max_length or context)
        slots = range(RESERVED_SLOTS, num_slots)
        scheduler = Scheduler(
            pages,
            slots,
            step_tokens=budget,
            snapshot_slots=snapshots or None,
            max_length=max_length,
            speculator=build_speculator(
                architecture.model, settings, draft, vocab_size, backups if snapshots else None, bool(gpu)
            ),
        )
        runner = ModelRunner(
            architecture,
            spec,
            KVCache.allocate(spec, check.reserved_pages + pages.total, page_size, backups.stop),
            num_slots=num_slots,
            max_pages=max(pages.needed(context), check.reserved_pages),
            vocab_size=vocab_size,
            step_tokens=budget,
            sampler=sampler,
        )
        engine = BatchedEngine(scheduler, runner, check, context, max_length)
        if memory:
            engine.adapter_bytes = memory.adapter_bytes(spec, pages.total * page_size, extra_slots)
        if gpu and setup:
            engine.graph_sizes = setup.capture_graphs(runner, check, settings.max_batch)
            engine.fast_paths = setup.fast_paths
            engine.adapter_setup = set_up_adapters(engine, gpu, engine.adapter_setup)
    return engine


def _checked_runner(architecture: Architecture, check: SelfCheck, page_size: int, vocab_size: int) -> ModelRunner:
    """A runner that has only the reserved slots and pages, and has passed the self-check with plain attention."""
    try:
        spec = check.probe_cache_spec()
        runner = ModelRunner(
            architecture,
            spec,
            KVCache.allocate(spec, check.reserved_pages, page_size, RESERVED_SLOTS),
            num_slots=RESERVED_SLOTS,
            max_pages=max(-(-MEASURED_PROMPT // page_size), check.reserved_pages),
            vocab_size=vocab_size,
            step_tokens=1,
        )
        if check.share_of_tolerance(check.packed_logits(runner, runner.executor)) >= 1:
            raise Unbatchable("packed steps do not give the logits of its own forward pass")
    except (Unbatchable, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Unbatchable(f"a packed step fails on it ({type(error).__name__}: {error})") from error
    return runner


def _allocator(
    architecture: Architecture,
    spec: CacheSpec,
    settings: ModelSettings,
    check: SelfCheck,
    context: int,
    snapshots: int,
    spare: Spare | None,
) -> PageAllocator:
    page_size, sides = settings.page_size or _PAGE_SIZE, _sides(architecture)
    pages, keep = cache_tokens(spec, settings.cache_mb, snapshots, spare, settings.tensor_parallel) // page_size, None
    if settings.cache_mb is None:
        pages = min(pages, 4 * sides * settings.max_batch * -(-context // page_size))
        if spare is None:  # or on the CPU old prefixes would in time claim the whole cache's memory
            keep = remembered_tokens(spec, unpacked_bytes(architecture.model)) // page_size
    if pages < sides:
        advice = "raise `cache_mb`" if settings.cache_mb else "raise `gpus`, or lower `max_batch`"
        raise LoadFailed(f"no memory is left for keys and values: {advice}")
    return PageAllocator(range(check.reserved_pages, check.reserved_pages + pages), page_size, keep)


def _sides(architecture: Architecture) -> int:
    return 2 if architecture.model.config.is_encoder_decoder else 1  # a source has pages of its own
