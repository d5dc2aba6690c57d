"""Measurements that `make bench` leaves out unless they are named."""

import asyncio
import math
from pathlib import Path

from benchmarks import client, engine, servers
from benchmarks.comparisons import HEADER, LLAMA, SMOLLM, median, over_http, row, thrice
from benchmarks.report import write_table
from benchmarks.workloads import WORKLOADS
from deployments.protocol import Request
from deployments.protocol.parameters import Parameters
from deployments.worker.worker import Worker

_PROSE = Path(__file__).parents[1] / "LICENSE"
_WINDOW = 512  # tokens


def long_prompts() -> None:
    name = "single, long prompts"
    with servers.llama_server(SMOLLM) as llama:
        theirs = over_http(llama, name)
    with servers.modelyard("causal", SMOLLM) as served:
        write_table("long", HEADER, [row(name, over_http(served, name), LLAMA, theirs)])


def large_model() -> None:
    source, names = "HuggingFaceTB/SmolLM2-1.7B-Instruct", ("single", "mixed")
    with servers.llama_server(source) as llama:
        theirs = [client.run(llama.url, WORKLOADS[name], seed) for seed, name in enumerate(names)]
    with servers.modelyard("causal", source) as served:
        ours = [client.run(served.url, WORKLOADS[name], seed) for seed, name in enumerate(names)]
    rows = [row(name, [one], LLAMA, [other]) for name, one, other in zip(names, ours, theirs, strict=True)]
    write_table("large", HEADER, rows)


def int8() -> None:
    rows = []
    for quantize in (None, "int8"):
        with engine.tuned_worker("causal", SMOLLM, quantize=quantize) as worker:
            rates = [
                median(thrice(lambda seed, name=name: asyncio.run(engine.run(worker, WORKLOADS[name], seed)))).rate
                for name in ("single", "mixed")
            ]
            rows.append([quantize or "unset", *(f"{r:.3g}" for r in rates), f"{asyncio.run(_perplexity(worker)):.3f}"])
    write_table("int8", ("`quantize`", "single", "mixed", "Perplexity"), rows)


async def _perplexity(worker: Worker) -> float:
    tokens = [span.id for span in await worker.tokenize(" ".join(_PROSE.read_text().split()), False)]
    scores = []
    for first in range(0, len(tokens), _WINDOW):
        request = Request(tokens[first : first + _WINDOW], Parameters(max_new_tokens=0), echo=True, logprobs=0)
        async for events in worker.generate(request):
            scores += [token.logprob for token in events[0].prompt if token.logprob is not None]
    return math.exp(-sum(scores) / len(scores))
