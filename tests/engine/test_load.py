"""Failures, cancellations and overload: each touches only the request that it belongs to."""

import asyncio
import threading
from contextlib import aclosing
from dataclasses import replace
from itertools import count

import pytest
import torch

from deployments.engine import core, runner, tasks
from deployments.engine.sampling import sampler
from deployments.engine.sampling.restrictions import Restrictor
from deployments.engine.sampling.sampler import Sampler
from deployments.engine.step_inputs import InputBuilder
from deployments.protocol import Request
from deployments.protocol.errors import GenerationFailed, Overloaded, Unavailable
from deployments.protocol.parameters import Parameters
from deployments.worker.outputs import ChoiceDecoder
from tests.support.architectures import llava, write_text_model, write_vision_model
from tests.support.oracle import assert_idle, events_of, expected, reference_model, token_cases, tokens_of, working

CASES = token_cases((20, 3, 35))
POISON = 1234
ENDLESS = Request([5, 6], Parameters(max_new_tokens=1000, ignore_eos=True), stream=True)


def answers(worker):
    return [tokens_of(worker, case.prompt, max_new_tokens=case.new_tokens, ignore_eos=True) for case in CASES]


def before_embedding(worker, hook):
    embedding = worker.loaded.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: hook(inputs[0]))
    return embedding


def added_sequences(worker):
    """Every sequence that the engine is given from now on."""
    sequences, add = [], worker.core.add
    worker.core.add = lambda new, receive: (sequences.extend(new), add(new, receive))
    return sequences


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


@pytest.mark.parametrize(
    ("owner", "name", "is_poisoned"),
    [
        (Sampler, "admit", lambda _, admission: POISON in admission.tokens),
        (InputBuilder, "build", lambda _, chunks, *__: any(POISON in chunk.tokens for chunk in chunks)),
        (runner, "launch_scores", lambda _, targets, __: POISON in targets),
        (sampler, "launch_scores", lambda *_: True),
        (Restrictor, "accept", lambda restrictor, _: POISON in restrictor._history),
        (ChoiceDecoder, "decode", lambda decoder, *_: POISON in decoder._prompt),
    ],
    ids=["admission", "inputs", "scoring the prompt", "sampling", "restrictions", "text"],
)
async def test_running_out_of_memory_in_any_part_of_a_step_fails_one_request(
    llama, reference, monkeypatch, owner, name, is_poisoned
):
    original = getattr(owner, name)

    def exhausting(*arguments):
        return torch.empty(2**60, dtype=torch.uint8) if is_poisoned(*arguments) else original(*arguments)

    monkeypatch.setattr(owner, name, exhausting)
    with working("causal", llama) as worker:
        bad = tokens_of(worker, [5, 6, POISON, 7], request={"echo": True, "logprobs": 1}, max_new_tokens=4)
        failure, *others = await asyncio.gather(bad, *answers(worker), return_exceptions=True)
        await assert_idle(worker)
        worker.check_health()
    assert isinstance(failure, Overloaded)
    assert "out of memory" in str(failure)
    assert others == [expected(reference, case, 10**6)[0] for case in CASES]


async def test_a_step_that_fails_halfway_leaves_no_wrong_recurrent_state(standins):
    source, poisoned = standins / "qwen3_5", []

    def fail(*_):
        if poisoned[-1]:
            raise RuntimeError("after the recurrent layers")

    with working("vision", source) as worker:
        before_embedding(worker, lambda tokens: poisoned.append(POISON in tokens))
        worker.loaded.model.get_output_embeddings().register_forward_pre_hook(fail)
        bad = tokens_of(worker, [5, 6, POISON], max_new_tokens=4)
        *others, failure = await asyncio.gather(*answers(worker), bad, return_exceptions=True)
    model = reference_model("vision", source)
    assert isinstance(failure, GenerationFailed)
    assert others == [expected(model, case, worker.loaded.decoding.vocab_size)[0] for case in CASES]


async def test_a_request_with_as_many_choices_as_slots_does_not_keep_another_out(llama):
    many = replace(ENDLESS, n=32)
    with working("causal", llama, max_batch=32) as worker:
        sequences = added_sequences(worker)
        async with aclosing(worker.generate(many)) as running:
            await anext(running)
            assert len(await tokens_of(worker, [7], max_new_tokens=2, ignore_eos=True)) == 2
            assert max(each.num_generated for each in sequences) < 1000
        await assert_idle(worker)


async def test_through_generate_a_request_waits_for_one_choice_of_each_other_and_not_for_all(tmp_path):
    many = Request([5, 6], Parameters(max_new_tokens=100, ignore_eos=True), stream=True, n=32)
    with working(write_text_model("bloom", tmp_path), tmp_path) as worker:
        sequences = added_sequences(worker)
        async with aclosing(worker.generate(many)) as first, aclosing(worker.generate(many)) as second:
            await asyncio.gather(anext(first), anext(second))
            assert len(await tokens_of(worker, [7], max_new_tokens=2, ignore_eos=True)) == 2
            assert sequences[31].num_generated == sequences[63].num_generated == 0


async def test_a_cached_image_does_not_wait_for_the_encoding_of_another(tmp_path):
    known, _, _, new = await write_vision_model(llava, tmp_path)
    begun, released = threading.Event(), threading.Event()

    def encode_slowly(*_):
        begun.set()
        while not released.is_set():
            tasks.pause()

    with working("vision", tmp_path) as worker:
        before = await tokens_of(worker, known.prompt, known.media, max_new_tokens=2)
        worker.loaded.model.model.vision_tower.register_forward_pre_hook(encode_slowly)
        slow = asyncio.create_task(tokens_of(worker, new.prompt, new.media, max_new_tokens=2))
        await asyncio.to_thread(begun.wait)
        async with asyncio.timeout(30):
            assert await tokens_of(worker, known.prompt, known.media, max_new_tokens=2) == before
        released.set()
        assert len(await slow) == 2


async def test_finished_tokens_are_sent_although_the_next_one_is_slow_to_come(llama):
    steps, released = count(), threading.Event()

    def hold_the_sixth(_):
        if next(steps) == 5:
            released.wait()

    with working("causal", llama, speculation="off") as worker:  # so that a step is one token
        before_embedding(worker, hold_the_sixth)
        try:
            async with aclosing(worker.generate(ENDLESS)) as messages, asyncio.timeout(30):
                received = 0
                while received < 5:
                    received += len(await anext(messages))
        finally:
            released.set()
    assert received == 5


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
        sequences = added_sequences(worker)
        async with aclosing(worker.generate(ENDLESS)) as running:
            await anext(running)
            waiting = asyncio.create_task(events_of(worker, [7], max_new_tokens=1000))
            while worker.core.num_unfinished < 2:
                await asyncio.sleep(0.001)
            waiting.cancel()
            await asyncio.wait([waiting])
        await assert_idle(worker)
    assert 0 < sequences[0].num_generated < 1000
    assert sequences[1].num_generated == 0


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
        worker.loaded.batched.scheduler.schedule = lambda: 1 / 0
        with pytest.raises(Unavailable):
            await tokens_of(worker, [5])
        with pytest.raises(Unavailable, match="stopped"):
            worker.check_health()
