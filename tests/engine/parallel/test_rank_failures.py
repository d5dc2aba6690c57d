"""A rank that fails ends its group at once, or within the stated time. A request that fails ends only itself."""

import asyncio
from contextlib import closing

import psutil
import pytest

from deployments.engine.parallel import group
from deployments.protocol.errors import GenerationFailed, Unavailable
from tests.support.oracle import assert_parity, token_cases, tokens_of
from tests.support.ranks import POISON, RankPool, failing_on_poison

pytestmark = pytest.mark.slow

LONG = {"max_new_tokens": 4000, "ignore_eos": True}


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(group, "SILENT_SECONDS", 5)
    with closing(RankPool(2)) as pool:
        yield pool


async def under_way(worker):
    request = asyncio.create_task(tokens_of(worker, [5], **LONG))
    while not worker.load().running:
        await asyncio.sleep(0.01)
    return request


async def assert_ends(worker, request, cause):
    with pytest.raises(Unavailable):
        await asyncio.wait_for(request, 60)  # a collective would wait for ten minutes
    with pytest.raises(Unavailable, match=cause):
        worker.check_health()


@pytest.mark.parametrize(
    ("fault", "cause"), [(psutil.Process.kill, "a rank has failed"), (psutil.Process.suspend, "rank 1 has stopped")]
)
async def test_a_rank_that_dies_or_freezes_fails_the_replica(fault, cause, pool, llama):
    with pool.working("causal", llama, 2) as worker:
        request = await under_way(worker)
        fault(psutil.Process(pool.processes[1].process.pid))
        await assert_ends(worker, request, cause)


async def test_an_idle_replica_notices_too(pool, llama):
    with pool.working("causal", llama, 2) as worker:
        pool.processes[1].end()
        with pytest.raises(Unavailable, match="a rank has failed"):
            for _ in range(600):
                worker.check_health()
                await asyncio.sleep(0.1)


async def test_a_step_that_fails_on_all_ranks_fails_one_request(pool, llama, reference):
    with pool.working("causal", llama, 2, [failing_on_poison]) as worker:
        others = asyncio.create_task(assert_parity(worker, reference, token_cases((33, 1, 17)), alone=0))
        while not worker.load().running:
            await asyncio.sleep(0.001)
        with pytest.raises(GenerationFailed):
            await tokens_of(worker, [5, POISON, 6])
        await others
        worker.check_health()


async def test_a_step_that_fails_on_one_rank_fails_the_replica(pool, llama):
    """Or its next collective would pair up with one that the other rank still waits in."""
    with pool.working("causal", llama, 2) as worker:
        pool.processes[1].enter(failing_on_poison)
        await assert_ends(worker, tokens_of(worker, [5, POISON, 6]), "rank 0 has stopped answering")
