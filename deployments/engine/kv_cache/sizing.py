"""How many pages and snapshots the cache has."""

from pathlib import Path

import psutil
import torch

from deployments.config import MEGABYTE
from deployments.engine.kv_cache.storage import CacheSpec

_CPU_CACHE_BYTES = 4096 * MEGABYTE
_LEAST_REMEMBERED_BYTES = 256 * MEGABYTE
_CPU_SHARE = 0.25  # of the machine's memory, at most
_CPU_SNAPSHOT_BYTES = 512 * MEGABYTE
_MAX_CPU_SNAPSHOTS = 256
_LEAST_SNAPSHOTS = 2
_MOST_BACKUPS = 4

Spare = dict[torch.device, int]  # the bytes on each GPU that pages and snapshots may take


def num_snapshots(spec: CacheSpec, max_batch: int, spare: Spare | None) -> int:
    """On a GPU each conversation can keep two, within a quarter of the memory. `spare` is None on the CPU."""
    if not spec.slot_bytes:
        return 0
    if spare is None:
        limits = [_MAX_CPU_SNAPSHOTS, _CPU_SNAPSHOT_BYTES // spec.slot_bytes.total()]
    else:
        limits = [2 * max_batch, *(spare[device] // 4 // size for device, size in spec.slot_bytes.items())]
    return max(min(limits), _LEAST_SNAPSHOTS)


def num_backups(spec: CacheSpec, max_batch: int, spare: Spare | None) -> int:
    """Of recurrent state: one for each sequence that speculates in a step. On a GPU, within a tenth of the memory."""
    if not spec.slot_bytes:
        return 0
    fitting = [spare[device] // 10 // size for device, size in spec.slot_bytes.items()] if spare else []
    return min([_MOST_BACKUPS, max_batch // 2, *fitting])


def cache_tokens(spec: CacheSpec, cache_mb: float | None, snapshots: int, spare: Spare | None, ranks: int = 1) -> int:
    """Over several cards the fullest one decides, since a page has rows in every layer.

    `spec` and `spare` are those of one of the `ranks`, which share the other budgets equally.
    """
    token_bytes = spec.token_bytes.total() * ranks
    if cache_mb is not None:
        return int(cache_mb * MEGABYTE / token_bytes)
    if spare is None:
        return min(_CPU_CACHE_BYTES, int(_machine_bytes() * _CPU_SHARE)) // token_bytes
    states = spec.slot_bytes
    return min(max(spare[device] - snapshots * states[device], 0) // size for device, size in spec.token_bytes.items())


def remembered_tokens(spec: CacheSpec, model_bytes: int) -> int:
    """The prefixes that no request holds may take as much of the machine's memory as the model does."""
    return max(model_bytes, _LEAST_REMEMBERED_BYTES) // spec.token_bytes.total()


def _machine_bytes() -> int:
    limit = Path("/sys/fs/cgroup/memory.max")
    stated = limit.read_text().strip() if limit.is_file() else ""
    return min(psutil.virtual_memory().total, int(stated)) if stated.isdigit() else psutil.virtual_memory().total
