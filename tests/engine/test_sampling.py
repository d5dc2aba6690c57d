"""Every way of choosing tokens, against `generate` with the same settings and seed."""

import asyncio

import pytest
import torch

from tests.support.architectures import write_text_model
from tests.support.oracle import Case, events_of, expected, reference_model, token_cases, tokens_of, working

CASE = Case(ids := [5, 6, 7, 5, 6, 300, 301], {"input_ids": torch.tensor([ids])}, new_tokens=24)


@pytest.fixture(scope="module")
def worker(llama):
    with working("causal", llama, step_tokens=16) as worker:
        yield worker


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7},
        {"temperature": 1.3, "top_k": 20},
        {"top_p": 0.05},
        {"top_k": 50, "top_p": 0.6, "temperature": 0.5, "repetition_penalty": 1.3},
        {"min_p": 0.3},
        {"typical_p": 0.2},
        {"epsilon_cutoff": 0.001},
        {"eta_cutoff": 0.5},
    ],
    ids=str,
)
async def test_a_seed_draws_the_tokens_of_generate(worker, reference, settings):
    torch.manual_seed(3)
    tokens, _ = expected(reference, CASE, 10**6, **{"do_sample": True, "top_k": 0} | settings)
    assert await tokens_of(worker, CASE.prompt, max_new_tokens=24, do_sample=True, seed=3, **settings) == tokens


@pytest.mark.parametrize("name", ["llama", "bloom"])
async def test_a_seed_draws_the_tokens_of_generate_when_the_model_has_more_rows_than_the_tokenizer(name, tmp_path):
    write_text_model(name, tmp_path)
    model = reference_model("causal", tmp_path)
    known = model.config.vocab_size
    model.resize_token_embeddings(known + 64, mean_resizing=False)
    model.save_pretrained(tmp_path)
    torch.manual_seed(3)
    tokens, _ = expected(model, CASE, known, do_sample=True, top_k=0, top_p=0.9)
    with working("causal", tmp_path) as worker:
        assert await tokens_of(worker, CASE.prompt, max_new_tokens=24, do_sample=True, top_p=0.9, seed=3) == tokens


async def test_a_reported_seed_gives_the_same_text_again(worker):
    settings = {"max_new_tokens": 24, "do_sample": True, "ignore_eos": True}
    events = await events_of(worker, CASE.prompt, request={"reports_seed": True}, **settings)
    again = await tokens_of(worker, CASE.prompt, seed=events[-1].finish.seed, **settings)
    assert again == [event.token.id for event in events]


async def test_a_preempted_request_goes_on_with_its_draws_and_penalties(worker, llama):
    settings = {"do_sample": True, "top_k": 3, "repetition_penalty": 0.7, "frequency_penalty": 0.3, "ignore_eos": True}

    def replies(worker):
        return asyncio.gather(*(tokens_of(worker, [5], max_new_tokens=80, seed=seed, **settings) for seed in range(4)))

    with working("causal", llama, cache_mb=128 * 512 / 2**20) as small:
        assert small.info().max_context == 128
        assert await replies(small) == await replies(worker)


async def test_settings_that_ban_or_punish_tokens(worker, reference):
    plain, _ = expected(reference, CASE, 10**6)
    for settings in (
        {"repetition_penalty": 0.3},
        {"repetition_penalty": 0.2, "no_repeat_ngram_size": 2},
        {"encoder_repetition_penalty": 50.0},
        {"suppress_tokens": plain[2:4]},
        {"begin_suppress_tokens": plain[:1]},
        {"bad_words_ids": [plain[3:5]]},
        {"forced_eos_token_id": 9},
        {"eos_token_id": plain[2]},
        {"eos_token_id": plain[2], "min_new_tokens": 5},
    ):
        tokens, _ = expected(reference, CASE, 10**6, **settings)
        assert tokens != plain, settings
        assert await tokens_of(worker, CASE.prompt, max_new_tokens=24, **settings) == tokens, settings


async def test_openai_penalties_count_generated_tokens(worker):
    favoured = {"logit_bias": {7: 50, 8: 30}, "max_new_tokens": 20}
    assert await tokens_of(worker, CASE.prompt, **favoured) == [7] * 20
    assert set(await tokens_of(worker, CASE.prompt, **favoured, frequency_penalty=2)) == {7, 8}


async def test_neighbours_do_not_change_a_seeded_request(worker):
    def sampled(prompt, seed):
        return tokens_of(worker, prompt, max_new_tokens=30, do_sample=True, top_k=40, seed=seed)

    alone = await sampled(CASE.prompt, 1)
    others = [sampled(case.prompt, seed) for seed, case in enumerate(token_cases((3, 40, 18)))]
    among, another_seed, *_ = await asyncio.gather(sampled(CASE.prompt, 1), sampled(CASE.prompt, 2), *others)
    assert among == alone != another_seed


async def test_log_probabilities_of_prompt_and_reply(worker, reference):
    (case,) = token_cases((40,))
    await tokens_of(worker, case.prompt, max_new_tokens=1)  # a cached prefix must not hide the prompt's
    events = await events_of(worker, case.prompt, request={"echo": True, "logprobs": 3}, max_new_tokens=4)
    tokens = [*events[0].prompt, *(event.token for event in events)]
    logprobs = reference(torch.tensor([[token.id for token in tokens]])).logits[0].log_softmax(-1)
    assert tokens[0].logprob is None
    for row, token in zip(logprobs, tokens[1:], strict=False):
        assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-3)
        assert [other.id for other in token.alternatives] == row.topk(3).indices.tolist()


@pytest.mark.parametrize("name", ["llama", "mt5"])
async def test_beam_search_beside_the_batch(name, tmp_path):
    family = write_text_model(name, tmp_path)
    model = reference_model(family, tmp_path)
    with working(family, tmp_path) as worker:
        events, greedy = await asyncio.gather(
            events_of(worker, CASE.prompt, request={"n": 2}, num_beams=3, max_new_tokens=8),
            tokens_of(worker, CASE.prompt, max_new_tokens=24, ignore_eos=True),
        )
    found = model.generate(**CASE.inputs, num_beams=3, num_return_sequences=2, max_new_tokens=8)
    assert [[e.token.id for e in events if e.choice == index] for index in range(2)] == found[:, -8:].tolist()
    assert greedy == expected(model, CASE, 10**6)[0]
