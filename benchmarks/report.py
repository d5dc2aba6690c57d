"""Writes figures into docs/performance.md."""

import platform
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks.tables import DOCS, replace_table, table
from deployments.planning.machine import usable_cores


def write_table(name: str, header: Sequence[str], rows: Sequence[Sequence[object]], note: str = "") -> None:
    """Each table names its machine, since the parts may be run on different ones."""
    text = f"{table(header, rows)}\n\n" + f"{note}\nMeasured on {_machine()}.".lstrip()
    print(text, end="\n\n", flush=True)
    replace_table(DOCS / "performance.md", name, text)


def write_plot(clients: Sequence[int], series: dict[str, dict[str, list[float]]]) -> None:
    """`series` is {title: {server: a value for each number of clients}}."""
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (title, servers) in zip(figure.subplots(1, len(series)), series.items(), strict=True):
        for server, values in servers.items():
            axes.plot(clients, values, marker="o", label=server)
        axes.set_xscale("log")
        axes.set_xticks(clients, map(str, clients))
        axes.minorticks_off()
        axes.set(title=title, xlabel="clients", ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(DOCS / "performance.png", dpi=100)


def _machine() -> str:
    named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = " ".join(re.sub(r"\((R|TM)\)", "", named[1]).split()) if named else platform.machine()
    return f"{usable_cores()} cores of this processor: {processor}, with {torch.backends.cpu.get_cpu_capability()}"
