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
async def stream(clock):
    """A stream whose first token has been sent: a function that gives it a token, and its messages."""
    stream = delivery.Delivery(stream=True, pacer=SimpleNamespace(streams=0, interval=lambda: 0.001), abort=None)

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
