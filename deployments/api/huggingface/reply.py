"""Formats events as TGI's replies, whole or streamed."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from statistics import fmean

from deployments.api import wire
from deployments.api.call import Batches
from deployments.api.choices import Choice, logprob
from deployments.api.huggingface.request import Task
from deployments.api.wire import Json
from deployments.protocol import Event, Finish, Token

# Every event of TGI's stream must have a token, even the single event of a request for zero new tokens.
NO_TOKEN = Token(0, b"", special=True)


def outputs(task: Task, choices: list[Choice], text_key: str) -> list[Json]:
    """Returns `n` outputs for each prompt, in order."""
    best_of = task.options.best_of
    results = []
    for start in range(0, len(choices), best_of):
        best, *others = sorted(choices[start : start + best_of], key=_mean_logprob, reverse=True)
        result: Json = {text_key: _text(task, best)}
        if task.options.detailed:
            result["details"] = _details(task, best)
            if others:
                sequences = [{"generated_text": _text(task, other), **_details(task, other)} for other in others]
                result["details"]["best_of_sequences"] = sequences
        results.append(result)
    return results


async def stream(task: Task, batches: Batches) -> AsyncGenerator[bytes, None]:
    choice = Choice(0)
    stripper = Stripper(started=bool(task.prefix(0).strip())) if task.compat.strip else None

    def render(event: Event) -> bytes:
        choice.events.append(event)
        token = event.token or NO_TOKEN
        text = stripper.push(event.text) if stripper else event.text
        item: Json = {"index": len(choice.events), "token": _token(token, text), "generated_text": None}
        if task.options.top_n_tokens:
            item["top_tokens"] = _alternatives(token)
        if event.finish:
            item["generated_text"] = _text(task, choice)
            if task.options.detailed:
                item["details"] = _ending(event.finish) | {"input_length": event.finish.prompt_tokens}
        return wire.event(item)

    async with aclosing(batches):
        async for batch in batches:
            yield b"".join(map(render, batch))


class Stripper:
    """`str.strip` for a text that comes in pieces: whitespace is held until something follows it."""

    def __init__(self, started: bool) -> None:
        self.started = started
        self.held = ""

    def push(self, piece: str) -> str:
        text = self.held + piece if self.started else piece.lstrip()
        released = text.rstrip()
        self.started |= bool(released)
        self.held = text[len(released) :]
        return released


def _text(task: Task, choice: Choice) -> str:
    text = task.prefix(choice.index // task.requests[0].n) + choice.text
    return text.strip() if task.compat.strip else text


def _mean_logprob(choice: Choice) -> float:
    return fmean([logprob(token) or 0 for token in choice.tokens] or [0])


def _details(task: Task, choice: Choice) -> Json:
    assert choice.finish  # `Call.generate` raises if a choice ends without one
    details = _ending(choice.finish) | {
        "prefill": [{"id": token.id, "text": token.text, "logprob": logprob(token)} for token in choice.prompt],
        "tokens": [_token(event.token, event.text) for event in choice.events if event.token],
    }
    if task.options.top_n_tokens:
        details["top_tokens"] = [_alternatives(token) for token in choice.tokens]
    return details


def _ending(finish: Finish) -> Json:
    return {"finish_reason": finish.reason, "generated_tokens": finish.completion_tokens, "seed": finish.seed}


def _token(token: Token, text: str) -> Json:
    """`text` is what this token added to the reply, so the tokens' texts join up to the reply.

    They therefore show no part of a stop string.

    Clients skip special tokens, so a special token that carries earlier held-back text is not marked as special.
    """
    return {"id": token.id, "text": text, "logprob": logprob(token), "special": token.special and not text}


def _alternatives(token: Token) -> list[Json]:
    return [_token(other, other.text) | {"special": other.special} for other in token.alternatives]
