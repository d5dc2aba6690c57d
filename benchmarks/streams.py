"""The latency of streams, by the number of clients."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from benchmarks.client import Run
from benchmarks.report import write_plot, write_table
from benchmarks.turns import Contender, in_turns
from benchmarks.workloads import crowd

RUNS = {1: 3, 4: 1, 16: 3, 64: 1}  # by the number of clients
_HEADER = ("Clients", "Server", "Tokens/s", "First token, median ms", "p99", "Between tokens, median ms", "p99")
_PANELS = {"Output tokens a second": 0, "First token, median ms": 1, "Between tokens, median ms": 3}


def compare_streams(contenders: Mapping[str, Contender]) -> None:
    figures: dict[str, list[np.ndarray]] = {server: [] for server in contenders}
    rows = []
    for clients, count in RUNS.items():
        seeds = range(200 + 10 * clients, 200 + 10 * clients + count)
        for server, runs in in_turns(contenders, crowd(clients), seeds).items():
            figures[server].append(np.median([timing(run) for run in runs], axis=0))
            rows.append([clients, server, *(f"{value:.0f}" for value in figures[server][-1])])
    repeated = " and ".join(str(clients) for clients, count in RUNS.items() if count > 1)
    write_table("streams", _HEADER, rows, f"At {repeated} clients, each figure is the median of three runs.")
    write_plot(
        list(RUNS),
        {title: {name: [one[at] for one in each] for name, each in figures.items()} for title, at in _PANELS.items()},
    )


def timing(run: Run) -> tuple[float, ...]:
    """The figures of one row of the table."""
    arrivals = [reply.arrivals for reply in run.replies]
    paces = [(reply.arrivals[-1] - reply.arrivals[0]) / (reply.tokens - 1) for reply in run.replies]
    pauses = [after - before for each in arrivals for before, after in pairwise(each)]
    seconds = *np.percentile([each[0] for each in arrivals], [50, 99]), np.median(paces), np.percentile(pauses, 99)
    return run.rate, *(1000 * value for value in seconds)
