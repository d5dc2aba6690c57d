"""Measurements that `make bench` leaves out unless they are named."""

import asyncio
import math
import tempfile
from pathlib import Path

from benchmarks import engine, servers
from benchmarks.comparisons import HEADER, LLAMA, OURS, SMOLLM, compare, median, rows, thrice
from benchmarks.report import write_table
from benchmarks.turns import Contender, in_turns
from benchmarks.workloads import WORKLOADS
from deployments.protocol import Request
from deployments.protocol.parameters import Parameters
from deployments.worker.worker import Worker

_PROSE = Path(__file__).parents[1] / "LICENSE"
_WINDOW = 512  # tokens


def start() -> None:
    with tempfile.TemporaryDirectory() as empty:
        with servers.modelyard("causal", SMOLLM, {"HF_ASSETS_CACHE": empty}) as first:
            pass
        with servers.modelyard("causal", SMOLLM, {"HF_ASSETS_CACHE": empty}) as again:
            pass
    with servers.llama_server(SMOLLM) as llama:
        pass
    table = [
        ["To serving", f"{first.ready_seconds:.0f}", f"{again.ready_seconds:.0f}", f"{llama.ready_seconds:.1f}"],
        ["To `compiled: ready`", f"{first.compiled_seconds:.0f}", f"{again.compiled_seconds:.0f}", ""],
    ]
    write_table("start", ("Seconds from `serve run`", "The first time", "From the cache", LLAMA), table)


def long_prompts() -> None:
    name = "single, long prompts"
    with servers.modelyard("causal", SMOLLM) as served, servers.llama_server(SMOLLM) as llama:
        results = {name: compare({OURS: Contender.over_http(served), LLAMA: Contender.over_http(llama)}, name)}
    write_table("long", HEADER, rows(results))


def large_model() -> None:
    source, names = "HuggingFaceTB/SmolLM2-1.7B-Instruct", ("single", "mixed")
    with servers.modelyard("causal", source) as served, servers.llama_server(source) as llama:
        contenders = {OURS: Contender.over_http(served), LLAMA: Contender.over_http(llama)}
        results = {name: in_turns(contenders, WORKLOADS[name], [seed]) for seed, name in enumerate(names)}
    write_table("large", HEADER, rows(results))


def int8() -> None:
    table = []
    for quantize in (None, "int8"):
        with engine.tuned_worker("causal", SMOLLM, quantize=quantize) as worker:
            rates = [
                median(thrice(lambda seed, name=name: asyncio.run(engine.run(worker, WORKLOADS[name], seed)))).rate
                for name in ("single", "mixed")
            ]
            table.append([quantize or "unset", *(f"{r:.3g}" for r in rates), f"{asyncio.run(_perplexity(worker)):.3f}"])
    write_table("int8", ("`quantize`", "single", "mixed", "Perplexity"), table)


async def _perplexity(worker: Worker) -> float:
    tokens = [span.id for span in await worker.tokenize(" ".join(_PROSE.read_text().split()), False)]
    scores = []
    for first in range(0, len(tokens), _WINDOW):
        request = Request(tokens[first : first + _WINDOW], Parameters(max_new_tokens=0), echo=True, logprobs=0)
        async for events in worker.generate(request):
            scores += [token.logprob for token in events[0].prompt if token.logprob is not None]
    return math.exp(-sum(scores) / len(scores))
