"""Drafts change neither tokens nor logits, whatever the architecture and the request."""

import asyncio
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from deployments.protocol import AdapterSource, Grammar
from tests.support.adapters import peft_model, write_adapter
from tests.support.architectures import qwen2_5_vl, write_vision_model
from tests.support.drafts import always_draft, assert_some_accepted_and_some_not, write_draft, write_pair
from tests.support.oracle import assert_parity, events_of, expected, reference_model, token_cases, tokens_of, working

CASES = [replace(case, new_tokens=22) for case in token_cases((33, 1, 14))]


@pytest.fixture(scope="module")
def speculation(llama, tmp_path_factory):
    return write_draft("causal", llama, tmp_path_factory.mktemp("drafts") / "llama")


@pytest.fixture(scope="module")
def drafting(llama, speculation):
    with working("causal", llama, speculation=speculation) as worker:
        always_draft(worker, rows=8)
        yield worker


@pytest.fixture(scope="module")
def plain(llama):
    with working("causal", llama, speculation="off") as worker:
        yield worker
        assert worker.load().drafted_tokens == 0


@pytest.mark.parametrize("name", ["gemma3", "mt5", "qwen3.5-moe"])
async def test_both_models_match_generate(name, tmp_path, on_path):
    (family, speculation), guessed = write_pair(name, tmp_path), []
    async with on_path(family, tmp_path / "model", speculation=speculation, step_tokens=20, page_size=4) as worker:
        always_draft(worker, rows=12)
        drafter = worker.loaded.batched.scheduler.speculator.drafter

        def record(counts, guess=drafter.guess):
            guesses = guess(counts)
            guessed.extend((each.source, list(each.tokens), tokens) for each, tokens in guesses.items() if tokens)
            return guesses

        with patch.object(drafter, "guess", record):
            await assert_parity(worker, reference_model(family, tmp_path / "model"), CASES)
        assert_some_accepted_and_some_not(worker)
        assert worker.loaded.draft.batched.load().pages_used == 0
    draft = reference_model(family, tmp_path / "draft")
    for source, tokens, guesses in guessed[::3]:
        ids = torch.tensor([tokens + guesses[:-1]])
        inputs = {"input_ids": torch.tensor([source]), "decoder_input_ids": ids} if source else {"input_ids": ids}
        assert draft(**inputs).logits[0, -len(guesses) :].argmax(1).tolist() == guesses


async def test_a_model_that_sees_images(tmp_path):
    cases = await write_vision_model(qwen2_5_vl, tmp_path / "model")
    speculation = write_draft("vision", tmp_path / "model", tmp_path / "draft")
    with working("vision", tmp_path / "model", speculation=speculation) as worker:
        always_draft(worker)
        await assert_parity(worker, reference_model("vision", tmp_path / "model"), cases[:2])
        assert_some_accepted_and_some_not(worker)


@pytest.mark.parametrize(
    ("request_fields", "parameters"),
    [
        ({}, {"do_sample": True, "seed": 3, "temperature": 0.1}),
        ({"fallback_seed": 4}, {"do_sample": True, "top_k": 2}),
        ({}, {"repetition_penalty": 0.9, "frequency_penalty": 0.2, "no_repeat_ngram_size": 2}),
        ({"grammar": Grammar("regex", "[ -~]{40}é[a-z ]{30}")}, {}),
        ({"logprobs": 2, "echo": True}, {}),
        ({"n": 2}, {"do_sample": True, "seed": 1, "temperature": 0.1}),
    ],
    ids=["seed", "no seed", "penalties", "grammar", "logprobs", "choices"],
)
async def test_a_request_gets_what_it_gets_without_drafts(drafting, plain, request_fields, parameters):
    before = drafting.load()
    replies = [
        await events_of(worker, CASES[0].prompt, request=request_fields, max_new_tokens=40, **parameters)
        for worker in (drafting, plain)
    ]
    ours, theirs = (sorted(events, key=lambda event: event.choice) for events in replies)
    assert [(each.token.id, each.text) for each in ours] == [(each.token.id, each.text) for each in theirs]
    assert [each.token.logprob for each in ours] == pytest.approx([each.token.logprob for each in theirs], abs=1e-4)
    assert drafting.load().accepted_tokens > before.accepted_tokens


async def test_a_reply_ends_in_the_middle_of_a_draft(drafting, plain):
    whole = await events_of(plain, CASES[0].prompt, max_new_tokens=9)
    for end in range(1, 9):
        by_token = {"stop_token_ids": (whole[end].token.id,)}
        for fields, parameters in ((by_token, {}), ({}, {"stop": (whole[end].text,)})):
            ours, theirs = [
                await events_of(worker, CASES[0].prompt, request=fields, max_new_tokens=20, **parameters)
                for worker in (drafting, plain)
            ]
            assert [each.text for each in ours] == [each.text for each in theirs]
            assert ours[-1].finish.reason == theirs[-1].finish.reason != "length"


async def test_an_adapter_verifies_what_the_base_would_draft(drafting, llama, tmp_path):
    folder = write_adapter("causal", llama, tmp_path, 0, strength=0.03)
    tokens, _ = expected(
        peft_model("causal", llama, folder), replace(CASES[0], adapter=AdapterSource("default", "")), 10**6
    )
    before, request = drafting.load(), {"adapter": AdapterSource("tuned", str(folder))}
    assert await tokens_of(drafting, CASES[0].prompt, request=request, max_new_tokens=22) == tokens
    assert drafting.load().accepted_tokens > before.accepted_tokens
    assert await tokens_of(drafting, CASES[0].prompt, max_new_tokens=22) != tokens


async def test_caches_too_small_for_all_the_requests(llama, speculation, plain):
    def replies(worker):
        return asyncio.gather(*(tokens_of(worker, [5 + at], max_new_tokens=70, ignore_eos=True) for at in range(3)))

    with working("causal", llama, speculation=speculation, cache_mb=128 * 512 / 2**20) as worker:
        always_draft(worker)
        assert await replies(worker) == await replies(plain)
        assert_some_accepted_and_some_not(worker)


async def test_a_failing_draft_model_harms_no_request(drafting, reference, caplog):
    with patch.object(drafting.loaded.draft.batched.runner, "executor", side_effect=RuntimeError("broken")):
        await assert_parity(drafting, reference, CASES)
    assert caplog.text.count("The draft model failed") == 1
    before = drafting.load()
    await assert_parity(drafting, reference, CASES[:1])
    assert drafting.load().accepted_tokens > before.accepted_tokens
