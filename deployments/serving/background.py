"""Keeps Ray's processes from interrupting a model that computes on the same cores.

An idle Ray wakes some two thousand times a second, mostly for a few microseconds. By default Linux lets a thread that
wakes take a busy core at once, and the model's other threads then wait for the one that was put aside. Under the policy
SCHED_BATCH, a thread that wakes waits for a free core or for its turn. Its share of the CPU stays the same.
"""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress

import psutil
import ray
from ray._private import state, worker


def keep_ray_in_background() -> None:
    """Call it in a worker. It leaves a cluster from `ray start` as it is, since other jobs may share that."""
    if sys.platform != "linux" or not ray.is_initialized():
        return
    with suppress(psutil.Error):
        raylet = next((parent for parent in psutil.Process().parents() if parent.name() == "raylet"), None)
        drivers = {job["DriverPid"] for job in state.jobs() if not job["IsDead"]}
        if raylet is None or raylet.ppid() not in drivers:
            return
        session = worker.global_worker.node.get_session_dir_path()
        for daemon in psutil.Process(raylet.ppid()).children():
            with suppress(psutil.Error):
                if session in " ".join(daemon.cmdline()):  # the driver may have children that are not Ray's
                    _schedule_as_batch([daemon, *daemon.children(recursive=True)])


def _schedule_as_batch(processes: Iterable[psutil.Process]) -> None:
    """The threads and processes that they start from now on inherit it. Any policy but the default one is kept."""
    for process in processes:
        with suppress(psutil.Error):
            for thread in process.threads():
                with suppress(OSError):
                    if os.sched_getscheduler(thread.id) == os.SCHED_OTHER:
                        os.sched_setscheduler(thread.id, os.SCHED_BATCH, os.sched_param(0))
