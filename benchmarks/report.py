"""Writes figures into docs/performance.md, each table between its own pair of comments."""

import re
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def write_table(name: str, header: Sequence[str], rows: Sequence[Sequence[object]], note: str = "") -> None:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows)]
    text = "\n".join([*lines, *(["", note] if note else [])])
    print(text, end="\n\n", flush=True)
    page = DOCS / "performance.md"
    place = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    written, found = place.subn(lambda match: f"{match[1]}{text}\n{match[2]}", page.read_text())
    if not found:
        raise LookupError(f"{page.name} has no place for the table '{name}'")
    page.write_text(written)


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
