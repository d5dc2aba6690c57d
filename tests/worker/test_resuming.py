"""A reply that is resumed after any of its tokens gives the remaining events of the uninterrupted one."""

from contextlib import aclosing
from dataclasses import replace

import pytest
from transformers import AutoProcessor

from deployments.engine.sampling import draws
from deployments.protocol import Chat, Grammar, Progress, Request
from deployments.protocol.errors import Overloaded, ReplicaLost
from deployments.protocol.parameters import Parameters
from tests.support.architectures import write_text_model
from tests.support.oracle import assert_idle, chat_case, picture, working
from tests.text.models import SMOL, T5, USER, tool

SAMPLED = {"do_sample": True, "temperature": 1.2, "top_p": 0.9}
WEATHER = tool("weather", {"city": {"enum": ["Oslo", "Lima"]}}, ["city"], additionalProperties=False)


def request(prompt="Once upon a time", n=1, grammar=None, **parameters):
    parameters = Parameters(**{"max_new_tokens": 12} | parameters)
    return Request(prompt, parameters, n=n, stream=True, grammar=grammar, fallback_seed=5)


async def reply(worker, asked, media=()):
    return [event async for events in worker.generate(asked, list(media)) for event in events]


def as_the_caller_sees(events):
    return [
        (e.choice, e.token.id, e.text, e.reasoning, e.calls, e.finish and (e.finish.reason, e.finish.completion_tokens))
        for e in sorted(events, key=lambda event: event.choice)
    ]


async def assert_resumes(worker, asked, media=(), every=3):
    whole = await reply(worker, asked, media)
    assert len(whole) > 2
    for cut in {*range(1, len(whole), every), len(whole) - 1}:
        tokens = {choice: [] for choice in range(asked.n)}
        for event in whole[:cut]:
            tokens[event.choice].append(event.token.id)
            if event.finish:
                del tokens[event.choice]
        rest = await reply(worker, replace(asked, progress=Progress("", tokens)), media)
        assert as_the_caller_sees(rest) == as_the_caller_sees(whole[cut:]), cut
        assert {event.finish.prompt_tokens for event in rest if event.finish} == {whole[-1].finish.prompt_tokens}
    await assert_idle(worker)
    return whole


@pytest.fixture(scope="module")
def smol():
    with working("causal", SMOL) as worker:
        yield worker


@pytest.fixture(scope="module")
def qwen(standins):
    with working("vision", standins / "qwen3_5") as worker:
        yield worker


@pytest.fixture(scope="module")
def unbatched(tmp_path_factory):
    write_text_model("granite-mamba", folder := tmp_path_factory.mktemp("unbatched"))
    with working("causal", folder) as worker:
        yield worker


@pytest.mark.parametrize(
    "asked",
    [
        request(),
        request(seed=3, **SAMPLED),
        request(**SAMPLED),
        request(n=2, seed=3, max_new_tokens=6, **SAMPLED),
        request("a a a a", frequency_penalty=1.5, presence_penalty=1, repetition_penalty=1.2, no_repeat_ngram_size=2),
        request(grammar=Grammar("regex", "(😀[0-9]){4}"), max_new_tokens=30),
    ],
    ids=["greedy", "seeded", "no seed", "choices", "penalties", "grammar and split characters"],
)
async def test_ways_of_decoding(smol, asked):
    await assert_resumes(smol, asked)


async def test_the_engines_thread_repeats_no_draw(smol, monkeypatch):
    skip_draws, positions = draws.skip_draws, []
    monkeypatch.setattr(draws, "skip_draws", lambda *given: positions.append(given[1]) or skip_draws(*given))
    await assert_resumes(smol, request(seed=3, **SAMPLED))
    assert positions == [0]


async def test_a_full_replica_takes_a_resumed_stream(llama):
    with working("causal", llama, max_batch=1, max_queue=0) as worker:
        whole = await reply(worker, asked := request([5, 6], ignore_eos=True))
        async with aclosing(worker.generate(request([7], max_new_tokens=300, ignore_eos=True))) as other:
            await anext(other)
            with pytest.raises(Overloaded):
                await reply(worker, asked)
            rest = await reply(worker, replace(asked, progress=Progress("", {0: [whole[0].token.id]})))
    assert as_the_caller_sees(rest) == as_the_caller_sees(whole[1:])


async def test_text_that_was_held_back_for_a_stop_string(smol):
    whole = await assert_resumes(smol, request("one, two, three,", stop=[" four, nine", " five, six"]), every=1)
    assert ("".join(event.text for event in whole), whole[-1].finish.reason) == (" four,", "stop_sequence")


async def test_a_tool_call_arrives_once_and_whole(qwen):
    chat = Chat([USER], [WEATHER], "required", parallel_tool_calls=False, template_arguments={"enable_thinking": False})
    whole = await assert_resumes(qwen, request(chat, max_new_tokens=200), every=7)
    assert [call.name for event in whole for call in event.calls] == ["weather"]


async def test_thinking_stays_thinking(qwen):
    whole = await assert_resumes(qwen, request(Chat([USER], template_arguments={"enable_thinking": True})))
    assert whole[-1].reasoning and not any(event.text for event in whole)


async def test_an_image(qwen, standins):
    source = standins / "qwen3_5"
    case = await chat_case(source, AutoProcessor.from_pretrained(source), "What is this?", [picture(0)])
    await assert_resumes(qwen, request(case.prompt), case.media)


async def test_an_encoder_decoder_model():
    with working("seq2seq", T5) as worker:
        await assert_resumes(worker, request("Translate English to German: The house is big.", seed=1, **SAMPLED))


@pytest.mark.parametrize("parameters", [{"min_new_tokens": 12}, {"seed": 3} | SAMPLED, SAMPLED])
async def test_a_model_that_cannot_be_batched(unbatched, parameters):
    assert unbatched.info().engine == "generate"
    await assert_resumes(unbatched, request([5, 6, 7], **parameters))


async def test_a_beam_search_cannot_go_on(smol):
    with pytest.raises(ReplicaLost):
        await reply(smol, replace(request(num_beams=2), progress=Progress("", {0: [5]})))
