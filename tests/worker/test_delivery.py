"""When a stream's messages leave."""

import asyncio
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from deployments.engine.sampling.params import Sample
from deployments.engine.sequence import Output
from deployments.worker import delivery

DECODER = SimpleNamespace(may_stop=False, finished=False, decode=lambda output, _: [output.samples[0].token])


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(delivery, "time", clock)
    return clock


@pytest.fixture
def pacer():
    return delivery.Pacer("cpu")


@pytest.fixture
async def stream(clock, pacer):
    """A stream beside another, after its first token: a function that gives it a token, and its messages."""
    pacer.streams.add("another")
    stream = delivery.Delivery(stream=True, pacer=pacer, abort=None)

    def put(token):
        stream.put(Output(0, samples=[Sample(token)]))

    async with aclosing(stream.messages({0: DECODER})) as messages:
        put(1)
        assert await anext(messages) == [1]
        yield put, messages


async def test_a_due_message_leaves_with_the_next_token(stream, clock, monkeypatch):
    monkeypatch.setattr(delivery, "_GRACE_SECONDS", 3600)
    put, messages = stream
    message = asyncio.ensure_future(anext(messages))
    put(2)
    await asyncio.sleep(0.01)
    clock.now = 1
    await asyncio.sleep(0.05)
    assert not message.done()
    put(3)
    assert await asyncio.wait_for(message, 60) == [2, 3]


async def test_tokens_are_not_held_back_when_no_more_come(stream, clock):
    put, messages = stream
    message = asyncio.ensure_future(anext(messages))
    put(2)
    await asyncio.sleep(0.01)
    assert not message.done()
    clock.now = 1
    assert await asyncio.wait_for(message, 60) == [2]


async def test_a_lone_stream_sends_each_token_with_no_time_between_them(clock, pacer):
    waiting = delivery.Delivery(stream=True, pacer=pacer, abort=None)  # for a place in the batch
    unanswered = asyncio.ensure_future(anext(waiting.messages({0: DECODER})))
    stream = delivery.Delivery(stream=True, pacer=pacer, abort=None)
    async with aclosing(stream.messages({0: DECODER})) as messages:
        for token in range(5):
            message = asyncio.ensure_future(anext(messages))
            await asyncio.sleep(0)
            stream.put(Output(0, samples=[Sample(token)]))
            assert await asyncio.wait_for(message, 60) == [token]
    unanswered.cancel()
    assert not pacer.streams


def test_streams_send_together_and_less_often_as_they_grow_in_number(clock, pacer):
    def one_round(streams):
        pacer.streams = set(range(streams))
        clock.now = started = clock.now + 1
        dues = set()
        for stream in range(streams):
            dues.add(pacer.next_due(stream))
            clock.now += 1e-5
        [due] = dues
        return due - started

    assert 0 < one_round(2) < one_round(16) < one_round(500) == pytest.approx(delivery._LONGEST_INTERVAL)


def test_a_stream_that_is_left_alone_does_not_wait_for_the_others_time(clock, pacer):
    pacer.streams = set(range(16))
    assert pacer.next_due(0) > clock.now
    pacer.streams = {0}
    assert pacer.next_due(0) == clock.now
