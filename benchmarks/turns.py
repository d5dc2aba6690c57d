"""Lets servers take turns run by run, since a virtual machine's speed drifts by more than they differ."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import psutil

from benchmarks import client
from benchmarks.client import Run
from benchmarks.servers import Served
from benchmarks.workloads import Workload
from tests.support.server import process_tree

_WAKE_SECONDS = 1  # for the timers that came due while a server was suspended


@dataclass(frozen=True)
class Contender:
    run: Callable[[Workload, int], Run]  # takes the seed
    root_pid: int | None = None  # None for one that runs in this process, and so costs nothing while it waits

    @classmethod
    def over_http(cls, served: Served, stream: bool = False) -> "Contender":
        return cls(partial(client.run, served.url, stream=stream), served.root_pid)


def in_turns(contenders: Mapping[str, Contender], workload: Workload, seeds: Iterable[int]) -> dict[str, list[Run]]:
    """A run of each contender for each seed. The others are suspended meanwhile, since an idle Ray uses CPU time."""
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for seed in seeds:
        for name, contender in contenders.items():
            with suspended({other.root_pid for other in contenders.values()} - {contender.root_pid, None}):
                time.sleep(_WAKE_SECONDS)
                runs[name].append(contender.run(workload, seed))
            time.sleep(_WAKE_SECONDS)  # Ray gives up on a process that misses several health checks in a row
    return runs


@contextmanager
def suspended(root_pids: Iterable[int]) -> Iterator[None]:
    """Stops these processes and their descendants for a while."""
    processes = [process for pid in root_pids for process in process_tree(pid)]
    try:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()
