"""Tensor parallelism on the CPU: what each of two ranks holds, what they exchange, and what the second one gains."""

import asyncio
import pickle
import time
from contextlib import closing
from unittest.mock import patch

from benchmarks import engine, servers
from benchmarks.comparisons import median, rates
from benchmarks.report import write_table
from benchmarks.turns import Contender, in_turns
from benchmarks.workloads import WORKLOADS
from deployments.config import MEGABYTE
from deployments.engine.batch import Batch
from deployments.engine.cpu.packing import stored_bytes
from deployments.engine.parallel.remote_runner import RemoteRunner
from deployments.worker.sharded import ShardedWorker
from tests.support.oracle import tokens_of
from tests.support.ranks import RankPool, traffic

SOURCE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def tensor_parallel() -> None:
    _sizes()
    with (
        servers.modelyard("causal", SOURCE, threads=1) as one,
        servers.modelyard("causal", SOURCE, threads=1, tensor_parallel=2) as two,
    ):
        contenders = {"one": Contender.over_http(one), "two": Contender.over_http(two)}
        results = {name: in_turns(contenders, WORKLOADS[name], range(3)) for name in ("single", "mixed")}
    table = []
    for name, runs in results.items():
        texts = [[reply.text for run in each for reply in run.replies] for each in runs.values()]
        ratio, same = median(runs["two"]).rate / median(runs["one"]).rate, sum(map(str.__eq__, *texts))
        table.append([name, rates(runs["one"]), rates(runs["two"]), f"{ratio:.2f}", f"{same} of {len(texts[0])}"])
    write_table("ranks", ("Workload", "One rank of one thread", "Two ranks of one thread", "Ratio", "Same text"), table)


def _sizes() -> None:
    """With the default size of the cache, and once the weights are packed."""
    with engine.tuned_worker("causal", SOURCE) as worker:
        runner, pages = worker.loaded.batched.runner, worker.loaded.batched.scheduler.pages
        whole = stored_bytes(worker.loaded.model), pages.total * pages.size * runner.spec.token_bytes.total()
        tokens = pages.total * pages.size
    with closing(RankPool(2)) as pool, pool.working("causal", SOURCE, 2, compile=True, speculation="off") as sharded:
        while sharded.info().compiled == "pending":
            time.sleep(0.5)
        pages = sharded.loaded.engine.scheduler.pages
        table = [["Without ranks", *(f"{size / MEGABYTE:,.0f} MB" for size in whole), f"{tokens:,}"]]
        for index, rank in enumerate(sharded.ranks()):
            sizes = zip((rank.weights, rank.pages), whole, strict=True)
            shares = (f"{size / MEGABYTE:,.0f} MB ({size / total:.0%})" for size, total in sizes)
            table.append([f"Rank {index} of 2", *shares, f"{pages.total * pages.size:,}"])
        write_table("rank-sizes", ("", "Weights", "Pages", "Tokens in those pages"), table)
        header = ("Step", "Tokens", "Collectives", "Bytes that a rank gives to them", "Bytes of the batch")
        write_table("rank-traffic", header, asyncio.run(_exchanges(sharded, pool)))


async def _exchanges(worker: ShardedWorker, pool: RankPool) -> list[list[str]]:
    steps: dict[tuple[int, int], list[str]] = {}  # by their numbers of chunks and tokens
    start = RemoteRunner.start

    def counted(runner: RemoteRunner, batch: Batch) -> object:
        before = pool.processes[0].run(traffic)
        step = start(runner, batch)
        counts = (
            now - then for now, then in zip(pool.processes[0].run(traffic).result(), before.result(), strict=True)
        )
        tokens = sum(len(chunk.tokens) for chunk in batch.chunks)
        steps[len(batch.chunks), tokens] = [f"{each:,}" for each in (tokens, *counts, len(pickle.dumps(batch)))]
        return step

    with patch.object(RemoteRunner, "start", counted):
        await asyncio.gather(*(tokens_of(worker, [100 + i], max_new_tokens=8, ignore_eos=True) for i in range(16)))
        await tokens_of(worker, list(range(200, 328)), max_new_tokens=4, ignore_eos=True)
    names = {(1, 1): "One sequence decodes", (16, 16): "Sixteen decode", (1, 128): "A prompt"}
    return [[name, *steps[size]] for size, name in names.items()]
