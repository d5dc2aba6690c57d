"""The bare engine, without Ray or HTTP. As a command, it measures that beside `generate`, on a GPU if there is one.

python -m benchmarks.engine [SOURCE]
"""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch

from benchmarks.baseline import Baseline
from benchmarks.client import Reply, Run
from benchmarks.workloads import WORKLOADS, Body, Workload
from deployments.config import Limits, ModelSettings
from deployments.protocol import Request
from deployments.protocol.parameters import Parameters
from deployments.worker.worker import Worker


@contextmanager
def tuned_worker(family: str, source: str, device: str = "cpu", **settings: Any) -> Iterator[Worker]:
    """`speculation` is off unless `settings` have it, as in `servers.modelyard`."""
    settings.setdefault("speculation", "off")
    with closing(Worker("model", ModelSettings(family=family, source=source, **settings), Limits(), device)) as worker:
        while worker.info().compiled == "pending":
            time.sleep(0.5)
        yield worker


def fill_cache(family: str, source: str) -> None:
    """With the model's kernels, packed weights and compiled step."""
    with tuned_worker(family, source):
        pass


async def run(worker: Worker, workload: Workload, seed: int) -> Run:
    clients = asyncio.Semaphore(workload.clients)

    async def send(body: Body) -> Reply:
        parameters = Parameters(max_new_tokens=body["max_tokens"], ignore_eos=True, **workload.decoding)
        async with clients:
            events = [event async for batch in worker.generate(Request(body["prompt"], parameters)) for event in batch]
        return Reply("".join(event.text for event in events), len(events))

    started = time.perf_counter()
    replies = await asyncio.gather(*map(send, workload.bodies(seed)))
    return Run(replies, time.perf_counter() - started)


def main(source: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    names = ("single", "mixed", "prefix")
    with tuned_worker("causal", source, device) as worker:
        info = worker.info()
        # The median, since the first of the runs may still compile a kernel.
        ours = [sorted(asyncio.run(run(worker, WORKLOADS[name], seed)).rate for seed in range(3))[1] for name in names]
    baseline = Baseline(source, device, getattr(torch, str(info.dtype)))
    baseline.complete({"prompt": "Warm up.", "max_tokens": 4})
    print(f"{source} in {info.dtype} on {device}, compiled: {info.compiled}. Output tokens a second:")
    for name, rate in zip(names, ours, strict=True):
        started = time.perf_counter()
        tokens = sum(baseline.complete(body)["usage"]["completion_tokens"] for body in WORKLOADS[name].bodies(0))
        plain = tokens / (time.perf_counter() - started)
        print(f"{name}: engine {rate:.0f}, generate {plain:.0f}, ratio {rate / plain:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
