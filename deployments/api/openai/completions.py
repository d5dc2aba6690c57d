"""/v1/completions."""

import codecs
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field
from starlette.responses import Response

from deployments.api import limits
from deployments.api.body import as_object, validate
from deployments.api.call import Call, CurrentCall
from deployments.api.choices import Choice, logprob
from deployments.api.conventions import COMPLETIONS
from deployments.api.markdown_images import raw_prompt, split_images
from deployments.api.openai.common import chunks, envelope, finish_reason, plain_reply, token_name
from deployments.api.openai.options import ChoicesOptions
from deployments.api.options import rows
from deployments.api.wire import EventStream, Json
from deployments.config import Limits
from deployments.protocol import MediaSource, Request, Token
from deployments.protocol.errors import InvalidRequest
from deployments.protocol.parameters import LARGEST, Count

Prompt = str | list[int]


class CompletionBody(ChoicesOptions):
    # Checked by `prompts`: pydantic would try each branch of the union on every one of a million token ids.
    prompt: Annotated[Any, Field(description="A text, a list of token ids, or a list of either.")]
    echo: bool = Field(False, description="Put the prompt, and its log-probabilities, before the reply.")
    logprobs: Count | None = Field(None, description="Report log-probabilities, with this many alternatives.")
    add_special_tokens: bool = True

    def prompts(self, settings: Limits) -> list[Prompt]:
        prompt = self.prompt
        prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
        limits.check(settings, "prompts", len(prompts), "prompts", "prompt")
        for param, each in rows(prompts, "prompt"):
            if not (isinstance(each, str) or is_token_ids(each)):
                others = "" if len(prompts) > 1 else ", or a list of either"
                raise InvalidRequest(f"`{param}` must be a text or a list of token ids{others}.", param)
        return prompts


def is_token_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(type(i) is int and 0 <= i <= LARGEST for i in prompt)


async def completions(call: CurrentCall) -> Response:
    """Continue a text, or several."""
    body, prompts, requests, media = read_completion(call)
    batches = call.generate_list(requests, media, "prompt")
    head = envelope(call, "cmpl-", "text_completion")
    writer = Writer(body, prompts)
    if body.stream:
        return EventStream(chunks(head, body, batches, lambda part: [writer.render(part)]))
    return await plain_reply(head, body, batches, writer.render)


def read_completion(call: Call) -> tuple[CompletionBody, list[Prompt], list[Request], list[list[MediaSource]]]:
    """The last three have an item for each prompt."""
    body = validate(CompletionBody, as_object(call.body))
    prompts = body.prompts(call.settings.limits)
    fields = {"logprobs": body.logprobs, "echo": body.echo, "add_special_tokens": body.add_special_tokens}
    shared = body.to_request("", COMPLETIONS, body.response_format, **fields)
    read = [
        (prompt, []) if isinstance(prompt, list) else raw_prompt(split_images(call, prompt, param))
        for param, prompt in rows(prompts, "prompt")
    ]
    return body, prompts, [replace(shared, prompt=prompt) for prompt, _ in read], [media for _, media in read]


class Writer:
    """Renders a choice, whole or part by part."""

    def __init__(self, body: CompletionBody, prompts: list[Prompt]) -> None:
        self.body = body
        self.prompts = prompts
        self.written: dict[int, int] = {}  # characters so far, for each choice that has begun

    def render(self, part: Choice) -> Json:
        echoed = self._echo(part) if self.body.echo and part.index not in self.written else ""
        start = self.written.get(part.index, 0)
        text = echoed + part.text + self.body.ending(part.finish)
        self.written[part.index] = start + len(text)
        return {
            "index": part.index,
            "text": text,
            "logprobs": None if self.body.logprobs is None else _logprobs(part, echoed, start),
            "finish_reason": finish_reason(part.finish),
        }

    def _echo(self, part: Choice) -> str:
        prompt = self.prompts[part.index // self.body.n]
        return prompt if isinstance(prompt, str) else b"".join(t.raw for t in part.prompt).decode(errors="replace")


def _logprobs(part: Choice, echoed: str, start: int) -> Json:
    tokens = [*part.prompt, *part.tokens]
    offsets = _offsets(part.prompt, echoed)
    position = start + len(echoed)
    for event in part.events:
        if event.token:
            offsets.append(position)
        position += len(event.text)
    return {
        "tokens": [token_name(token) for token in tokens],
        "token_logprobs": [logprob(token) for token in tokens],
        "top_logprobs": [_top(token) for token in tokens],
        "text_offset": offsets,
    }


def _offsets(tokens: tuple[Token, ...], text: str) -> list[int]:
    """Where each token starts in the text. What the tokenizer added, such as BOS or a leading space, has length 0."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    offsets, position = [], 0
    for token in tokens:
        offsets.append(position)
        piece = decoder.decode(token.raw)
        if not text.startswith(piece, position):
            piece = "" if token.special else piece.removeprefix(" ")
        position = min(position + len(piece), len(text))
    return offsets


def _top(token: Token) -> dict[str, float | None] | None:
    if token.logprob is None:
        return None
    # If two tokens have the same name, keep the more likely one, which comes first: lm-eval compares the largest value
    # here with the token's own.
    top: dict[str, float | None] = {}
    for candidate in (*token.alternatives, token):
        top.setdefault(token_name(candidate), logprob(candidate))
    return top
