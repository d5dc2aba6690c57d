"""modelyard with speculation beside itself without, as models of one server that take turns."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from benchmarks import client, servers
from benchmarks.client import Run
from benchmarks.comparisons import SMOLLM, median, rates
from benchmarks.engine import fill_cache
from benchmarks.natural import NATURAL
from benchmarks.report import write_table
from benchmarks.turns import Contender, in_turns
from benchmarks.workloads import Workload

_HEADER = ("Workload", "`speculation`", "Rate", "Rate with `off`", "Ratio", "Same text")


def speculation() -> None:
    write_table("speculation", _HEADER, _compare(SMOLLM, {"auto": "auto"}, NATURAL, seeds=range(3)))


def draft_model() -> None:
    source, settings = "HuggingFaceTB/SmolLM2-1.7B-Instruct", {"auto": "auto", "draft": {"draft": SMOLLM}}
    write_table("draft", _HEADER, _compare(source, settings, ("edit, 1 client", "chat, 1 client"), seeds=range(1)))


def _compare(source: str, settings: dict[str, Any], workloads: Iterable[str], seeds: range) -> list[list[str]]:
    settings = {"model": "off"} | settings
    models = {name: {"family": "causal", "source": source, "speculation": each} for name, each in settings.items()}
    fill_cache("causal", source)  # so that the replicas share the weights, and none needs a float32 copy of its own
    with servers.modelyard_with(models) as served:
        contenders = {name: _asking(served, name) for name in models}
        results = {name: in_turns(contenders, NATURAL[name], seeds) for name in workloads}
    return [
        _row(workload, name, runs[name], runs["model"])
        for workload, runs in results.items()
        for name in models
        if name != "model"
    ]


def _asking(served: servers.Served, model: str) -> Contender:
    def run(workload: Workload, seed: int) -> Run:
        return client.run(served.url, replace(workload, decoding=workload.decoding | {"model": model}), seed)

    return Contender(run)


def _row(workload: str, name: str, ours: list[Run], plain: list[Run]) -> list[str]:
    texts = ([reply.text for run in runs for reply in run.replies] for runs in (ours, plain))
    same = [one == other for one, other in zip(*texts, strict=True)]
    ratio = median(ours).rate / median(plain).rate
    return [workload, f"`{name}`", rates(ours), rates(plain), f"**{ratio:.2f}×**", f"{sum(same)} of {len(same)}"]
