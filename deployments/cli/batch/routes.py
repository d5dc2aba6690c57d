"""For a file of prompts: the route that suits the model, its request for a prompt, and the output in its reply."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from deployments.cli.batch.prompts import PromptOptions
from deployments.cli.batch.retries import Sender
from deployments.cli.batch.rows import INVALID, BatchError, Json, Prompt, Request, RowError

GENERATIVE = ("causal", "seq2seq", "vision")
POLLS, POLL_SECONDS = 120, 0.25  # for a model that has answered to show up as loaded


@dataclass(frozen=True)
class Route:
    path: str
    body: Callable[[Prompt], Json]
    output: Callable[[Any], Any]

    def request(self, prompt: Prompt) -> Request:
        return Request(self.path, self.body(prompt))


async def choose_route(sender: Sender, options: PromptOptions) -> Route:
    card = await _card(sender, options.model)
    name, family = card["id"], card["family"]
    if family in GENERATIVE:
        if await _has_chat_template(sender, card):
            return Route("/v1/chat/completions", _chat_body, lambda reply: _one(reply["choices"], _chat_output))
        # Not /v1/completions, whose default is to stop after 16 tokens.
        return Route(f"/models/{name}/generate", _generate_body, lambda reply: reply["generated_text"])
    if options.system is not None:
        raise BatchError(f"--system is for a model that generates text, but the family of '{name}' is {family}.")
    if family == "embedding":
        return Route("/v1/embeddings", _embedding_body, lambda reply: reply["data"][0]["embedding"])
    return Route(f"/models/{name}", _inputs_body, _labels if family == "classifier" else lambda reply: reply)


async def _card(sender: Sender, model: str) -> Json:
    while (reply := await sender.server.describe(model)).status == 429:
        await asyncio.sleep(reply.retry_after or 1)
    if reply.error:
        raise BatchError(reply.message)
    if not isinstance(reply.body, dict) or "family" not in reply.body:
        raise BatchError(f"{sender.server.url} is not a modelyard server: it does not give the family of '{model}'.")
    return reply.body


async def _has_chat_template(sender: Sender, card: Json) -> bool:
    """Only a replica knows, and an adapter may bring its own template. Counting tokens loads both."""
    name = card["id"]
    if _is_loaded(card):
        return card["has_chat_template"]
    sender.waiting_for = f"'{name}' to load"
    body = {"model": name, "messages": [{"role": "user", "content": "Hello"}]}
    try:
        reply = await sender.send(Request("/v1/messages/count_tokens", body))
    except RowError as error:
        raise BatchError(error.message) from None
    if reply.status >= 500:
        raise BatchError(reply.message)
    for _ in range(POLLS):
        if _is_loaded(card := await _card(sender, name)):
            return card["has_chat_template"]
        await asyncio.sleep(POLL_SECONDS)
    raise BatchError(f"'{name}' did not load: {card.get('reason') or reply.message or 'see the log of the server'}")


def _is_loaded(card: Json) -> bool:
    adapter = card.get("adapter")
    return card.get("has_chat_template") is not None and (not adapter or adapter["state"] == "loaded")


def _messages(prompt: Prompt) -> list[Json]:
    if isinstance(prompt.inputs, dict):
        raise RowError(INVALID, "This model takes a text or a list of messages, not an object or a `text_pair`.")
    system = [] if prompt.system is None else [{"role": "system", "content": prompt.system}]
    return system + (prompt.inputs if isinstance(prompt.inputs, list) else [{"role": "user", "content": prompt.inputs}])


def _chat_body(prompt: Prompt) -> Json:
    return {"model": prompt.model, "messages": _messages(prompt)} | prompt.parameters


def _generate_body(prompt: Prompt) -> Json:
    is_plain = isinstance(prompt.inputs, str) and prompt.system is None
    return _inputs_body(prompt) | ({} if is_plain else {"inputs": _messages(prompt)})


def _embedding_body(prompt: Prompt) -> Json:
    if not isinstance(prompt.inputs, str):
        raise RowError(INVALID, "An embedding model takes one text.")
    return {"model": prompt.model, "input": prompt.inputs} | prompt.parameters


def _inputs_body(prompt: Prompt) -> Json:
    return {"inputs": prompt.inputs} | ({"parameters": prompt.parameters} if prompt.parameters else {})


def _chat_output(choice: Json) -> Any:
    message = choice["message"]
    return message if message.get("tool_calls") else message["content"]


def _labels(reply: Any) -> Any:
    """A text's labels come within a list of one, except for a pair or zero-shot."""
    return reply[0] if len(reply) == 1 and isinstance(reply[0], list) else reply


def _one(items: list[Json], output: Callable[[Json], Any]) -> Any:
    """With `n` above 1, a list."""
    return output(items[0]) if len(items) == 1 else [output(item) for item in items]
