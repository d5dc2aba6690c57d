"""How large the key/value cache may be."""

from collections import Counter
from pathlib import Path

import psutil
import torch

from deployments.config import MEGABYTE
from deployments.engine.kv_cache.storage import KVSpec
from deployments.loading.gpu_memory import GPU_SHARE, weights_bytes

_CPU_CACHE_BYTES = 4096 * MEGABYTE
_LEAST_REMEMBERED_BYTES = 256 * MEGABYTE
_CPU_SHARE = 0.25  # of the machine's memory, at most


def cache_tokens(specs: dict[int, KVSpec], cache_mb: float | None, gpu_share: float, reserve: int) -> int:
    """`reserve` is the bytes that recurrent states will take."""
    token_bytes: Counter[torch.device] = Counter()
    for spec in specs.values():
        token_bytes[spec.device] += spec.token_bytes
    if cache_mb is not None:
        return int(cache_mb * MEGABYTE / token_bytes.total())
    reserve //= len(token_bytes)
    return min(max(_spare(device, gpu_share, reserve), 0) // size for device, size in token_bytes.items())


def remembered_tokens(specs: dict[int, KVSpec], model_bytes: int) -> int:
    """The prefixes that no request holds may take as much of the machine's memory as the model does."""
    return max(model_bytes, _LEAST_REMEMBERED_BYTES) // sum(spec.token_bytes for spec in specs.values())


def _spare(device: torch.device, gpu_share: float, reserve: int) -> int:
    if device.type == "cpu":
        return min(_CPU_CACHE_BYTES, int(_machine_bytes() * _CPU_SHARE))
    free, _ = torch.cuda.mem_get_info(device)
    own = weights_bytes(device.index or 0, gpu_share) - torch.cuda.memory_allocated(device)
    return min(own, int(free * GPU_SHARE)) - reserve


def _machine_bytes() -> int:
    limit = Path("/sys/fs/cgroup/memory.max")
    stated = limit.read_text().strip() if limit.is_file() else ""
    return min(psutil.virtual_memory().total, int(stated)) if stated.isdigit() else psutil.virtual_memory().total
