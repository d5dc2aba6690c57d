"""A node's resources, and the detection of this machine's."""

import math
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: int = 0
    accelerator_type: str | None = None
    id: str = ""
    head: bool = False


def this_machine() -> Node:
    """The one node that `serve run` would start here."""
    return Node(cpus=usable_cores(), gpus=_count_gpus(), head=True)


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The physical cores that this process may use. More threads than that only slow matrix multiplication down."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count(), _quota(cgroup)]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return min((limit for limit in limits if limit), default=1)


def limit_spinning() -> None:
    """Shortens OpenMP's busy-waiting. Call it before torch is imported.

    OpenMP's threads spin while they wait for each other. When another replica is busy on the same cores, that takes CPU
    time from the threads being waited for, and a step takes many times as long.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")


def _quota(cgroup: Path) -> int | None:
    """A container's CPU limit, under cgroup version 2 or 1."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((cgroup / file).read_text() for file in files).split()
        except OSError:
            continue
        return None if quota in ("max", "-1") else max(1, math.floor(int(quota) / int(period)))
    return None


def _count_gpus() -> int:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return 0
    installed = sum(line.startswith("GPU ") for line in listing.splitlines())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return installed
    return min(installed, sum(device not in ("", "-1") for device in visible.split(",")))
