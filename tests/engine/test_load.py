"""Failures, cancellations and overload: each touches only the request that it belongs to."""

import asyncio
import threading
from contextlib import aclosing

import pytest
import torch

from deployments.engine import core
from deployments.protocol import Request
from deployments.protocol.errors import GenerationFailed, Overloaded, Unavailable
from deployments.protocol.parameters import Parameters
from tests.support.architectures import write_text_model
from tests.support.oracle import assert_idle, events_of, expected, token_cases, tokens_of, working

CASES = token_cases((20, 3, 35))
POISON = 1234
ENDLESS = Request([5, 6], Parameters(max_new_tokens=1000, ignore_eos=True), stream=True)


def answers(worker):
    return [tokens_of(worker, case.prompt, max_new_tokens=case.new_tokens, ignore_eos=True) for case in CASES]


def before_embedding(worker, hook):
    embedding = worker.engine.batching.runner.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: hook(inputs[0]))
    return embedding


@pytest.mark.parametrize(
    ("cause", "error"),
    [(RuntimeError, GenerationFailed), (torch.OutOfMemoryError, Overloaded), (None, GenerationFailed)],
)
async def test_one_request_fails_and_its_neighbours_finish_unchanged(llama, reference, cause, error):
    def fail(tokens):
        if cause and POISON in tokens:
            raise cause("in /home/someone/secret")

    with working("causal", llama) as worker:
        before_embedding(worker, fail).weight[POISON] = torch.nan
        bad = tokens_of(worker, [5, 6, POISON], max_new_tokens=4)
        failure, *others = await asyncio.gather(bad, *answers(worker), return_exceptions=True)
        await assert_idle(worker)
        later = await asyncio.gather(*answers(worker))  # on pages that held NaN
    assert isinstance(failure, error)
    assert "secret" not in str(failure)
    assert others == later == [expected(reference, case, 10**6)[0] for case in CASES]


async def test_a_full_queue_refuses_and_recovers(llama):
    with working("causal", llama, max_batch=2, max_queue=1) as worker:
        burst = [tokens_of(worker, [5 + index], max_new_tokens=5, ignore_eos=True) for index in range(30)]
        results = await asyncio.gather(*burst, return_exceptions=True)
        assert [len(each) for each in results[:3]] == [5, 5, 5]
        assert all(isinstance(each, Overloaded) and "max_queue" in str(each) for each in results[3:])
        assert await tokens_of(worker, [5], max_new_tokens=5, ignore_eos=True) == results[0]


async def test_a_burst_of_longest_prompts_is_answered_from_a_small_pool(llama, reference):
    cases = token_cases([100] * 6)
    with working("causal", llama, cache_mb=128 * 512 / 2**20) as worker:
        assert worker.info().max_context == 128
        asked = [tokens_of(worker, case.prompt, max_new_tokens=case.new_tokens, ignore_eos=True) for case in cases]
        assert await asyncio.gather(*asked) == [expected(reference, case, 10**6)[0] for case in cases]


@pytest.mark.parametrize("name", ["llama", "bloom"])
async def test_cancelling_frees_a_running_and_a_waiting_request(name, tmp_path):
    with working(write_text_model(name, tmp_path), tmp_path, max_batch=1) as worker:
        async with aclosing(worker.generate(ENDLESS)) as running:
            await anext(running)
            waiting = asyncio.create_task(events_of(worker, [7], max_new_tokens=1000))
            while len(worker.engine.jobs) < 2:
                await asyncio.sleep(0.001)
            jobs = sorted(worker.engine.jobs, key=lambda job: job.generated)
            waiting.cancel()
            await asyncio.wait([waiting])
        await assert_idle(worker)
    assert jobs[0].generated == 0
    assert 0 < jobs[1].generated < 1000


async def test_a_repeated_prompt_reports_its_cached_tokens(llama):
    with working("causal", llama) as worker:
        first, second = [await events_of(worker, CASES[2].prompt, max_new_tokens=5) for _ in range(2)]
    assert (first[-1].finish.cached_tokens, second[-1].finish.cached_tokens) == (0, 32)
    assert [event.token for event in first] == [event.token for event in second]


async def test_a_long_step_is_healthy_and_a_stuck_one_is_not(llama, monkeypatch):
    entered, released = threading.Event(), threading.Event()

    def hold(_):
        entered.set()
        released.wait()

    with working("causal", llama) as worker:
        before_embedding(worker, hold)
        answer = asyncio.create_task(tokens_of(worker, [5], max_new_tokens=1))
        await asyncio.to_thread(entered.wait)
        worker.check_health()
        monkeypatch.setattr(core, "_STUCK_SECONDS", 0)
        with pytest.raises(Unavailable, match="no progress"):
            worker.check_health()
        released.set()
        assert len(await answer) == 1


async def test_a_dead_engine_answers_its_requests_and_fails_its_health_check(llama):
    with working("causal", llama) as worker:
        worker.engine.batching.scheduler.schedule = lambda: 1 / 0
        with pytest.raises(Unavailable):
            await tokens_of(worker, [5])
        with pytest.raises(Unavailable, match="stopped"):
            worker.check_health()
