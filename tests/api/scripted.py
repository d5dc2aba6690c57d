"""A backend that says what it is told to, and remembers what it was asked."""

import asyncio
import json
from contextlib import nullcontext
from dataclasses import replace

import httpx
import numpy as np

from deployments.api import create_app
from deployments.config import Settings
from deployments.protocol import ClassifierInfo, Event, Finish, ModelInfo, ModelStatus, PoolingResult, Span, Token

MODELS = {
    "chat": {"family": "causal", "source": "org/chat"},
    "eyes": {"family": "vision", "source": "org/eyes"},
    "dsp": {"family": "seq2seq", "source": "org/t5", "compat": {"reply": "choices", "cached_replies": 2}},
    "summary": {"family": "seq2seq", "source": "org/t5", "task": "summarization"},
    "llama": {
        "family": "causal",
        "source": "/srv/private/llama",
        "compat": {"reply": "object", "strip": True, "truncate": 1024, "truncation_side": "right"},
    },
    "custom": {"family": "handler", "source": "org/custom"},
    "vectors": {"family": "embedding", "source": "org/vectors"},
    "judge": {"family": "classifier", "source": "org/judge"},
}
USER = [{"role": "user", "content": "Hi"}]
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": WEATHER}]
EOS = Token(2, b"</s>", special=True)
PROMPT = (Token(1, b"<s>", True), Token(5, b"H", False, -3.0), Token(6, b"i", False, -4.0))


def word(text, /, **fields):
    return Event(0, Token(10 + len(text), text.encode(), special=False), **{"text": text} | fields)


class ScriptedBackend:
    def __init__(self):
        self.script = [word("Hello"), word(" 世"), word("界"), Event(0, EOS)]
        self.reason = "eos_token"
        self.stop = None  # the stop string that matched
        self.batch_size = 2
        self.fail_after = None  # (batches, error)
        self.fail_on = None  # (prompt, error)
        self.hang_after = None  # batches
        self.statuses = {}
        self.calls = []
        self.running = self.most_running = 0

    @property
    def request(self):
        return self.calls[-1][1]

    @property
    def media(self):
        return self.calls[-1][2]

    async def generate(self, model, request, media):
        self.calls.append((model, request, media))
        events = [self._event(request, c, i) for i in range(len(self.script)) for c in range(request.n)]
        size = self.batch_size if request.stream else len(events)
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            for sent, start in enumerate(range(0, len(events), size)):
                await asyncio.sleep(3600 if sent == self.hang_after else 0)
                if self.fail_after and sent == self.fail_after[0]:
                    raise self.fail_after[1]
                if self.fail_on and request.prompt == self.fail_on[0]:
                    raise self.fail_on[1]
                yield events[start : start + size]
        finally:
            self.running -= 1

    def _event(self, request, choice, index):
        event = replace(self.script[index], choice=choice)
        if event.token and event.token.logprob is None and request.logprobs is not None:
            others = tuple(Token(100 + k, b"alt%d" % k, False, -0.1 - k) for k in range(request.logprobs))
            logprob = -0.5 if choice == 1 else -1.0 - choice  # the second choice is the likeliest
            event = replace(event, token=replace(event.token, logprob=logprob, alternatives=others))
        if index == 0:
            event = replace(event, prompt=PROMPT if request.echo else (), prompt_tokens=3, cached_tokens=2)
        if index == len(self.script) - 1 and self.reason:
            seed = (request.parameters.seed or 99) if request.parameters.do_sample else None
            count = sum(each.token is not None for each in self.script)
            event = replace(event, finish=Finish(self.reason, 3, count, cached_tokens=2, seed=seed, stop=self.stop))
        return event

    def admit_list(self, model, name):
        return nullcontext()

    async def tokenize(self, model, text, add_special_tokens):
        return [Span(1, "", 0, 0)] * add_special_tokens + [Span(7, text, 0, len(text))]

    async def count_tokens(self, model, request, media):
        self.calls.append((model, request, media))
        return len(PROMPT)

    async def pool(self, model, request):
        self.calls.append((model, request, []))
        values = np.arange(len(request.fields), dtype=np.float32)[:, None]
        return PoolingResult(values, len(values), ClassifierInfo(("relevant",), "sigmoid", "none", None))

    async def call_handler(self, model, call):
        self.calls.append((model, call, []))
        if self.fail_after:
            raise self.fail_after[1]
        return b'{"label": "cat"}'

    async def status(self, model):
        return self.statuses.get(model, ModelStatus("ready", 1, info=ModelInfo("batched", max_context=512)))


def make_app(backend, api_key=None, **settings):
    return create_app(Settings.model_validate({"models": MODELS} | settings), backend, api_key)


def connect(backend, api_key=None, **settings):
    transport = httpx.ASGITransport(make_app(backend, api_key, **settings))
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")


def events(reply):
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"].startswith("text/event-stream")
    lines = [line.removeprefix("data: ") for line in reply.text.splitlines() if line.startswith("data:")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]
