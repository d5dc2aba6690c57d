"""/v1/responses, stateless: every request carries its whole conversation."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, ClassVar, Literal

from pydantic import Field
from starlette.responses import Response

from deployments.api import wire
from deployments.api.body import as_object, validate
from deployments.api.call import Batches, Call, CurrentCall
from deployments.api.choices import Choice, collect
from deployments.api.conventions import CHAT
from deployments.api.grammars import Format
from deployments.api.ids import new_id
from deployments.api.messages import (
    CalledFunction,
    ChatMessage,
    ChatOptions,
    Content,
    Effort,
    PastCall,
    Returned,
    check_message_count,
)
from deployments.api.openai.options import OpenAiOptions
from deployments.api.openai.response_writer import ResponseWriter
from deployments.api.options import BodyModel
from deployments.protocol import Request
from deployments.protocol.errors import InvalidRequest
from deployments.protocol.parameters import Count

STATEFUL_KEYS = ("previous_response_id", "conversation", "background")


class Text(BodyModel):
    ignored_values: ClassVar = {"verbosity": ("medium",)}

    format: Format | None = None


class Reasoning(BodyModel):
    ignored_keys: ClassVar = frozenset({"summary", "generate_summary"})  # the thinking is given in full

    effort: Effort | None = None


class ResponseBody(OpenAiOptions, ChatOptions):
    ignored_values: ClassVar = OpenAiOptions.ignored_values | {"truncation": ("disabled",), "background": (False,)}
    aliases: ClassVar = OpenAiOptions.aliases | {"max_output_tokens": "max_new_tokens"}

    input: str | list[dict[str, Any]] = Field(description="A text, or messages, function calls and their outputs.")
    instructions: str | None = None
    max_output_tokens: Count | None = None
    n: Literal[1] = 1
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field([], description="`message.output_text.logprobs` adds log-probabilities.")
    top_logprobs: Count = 0


class CallItem(CalledFunction):
    call_id: str


class OutputItem(Returned):
    call_id: str
    output: Content


class Thought(Returned):
    text: str


class ReasoningItem(Returned):
    content: list[Thought] = Field([])
    summary: list[Thought] = Field([])


async def responses(call: CurrentCall) -> Response:
    """Answer a conversation, in the style of the Responses API. Nothing is stored."""
    fields = as_object(call.body)
    for key in STATEFUL_KEYS:
        if fields.get(key):
            raise InvalidRequest(f"`{key}` is not supported: nothing is stored, so send the whole `input`.", key)
    check_message_count(fields.get("input"), "input", call.settings.limits)
    body = validate(ResponseBody, fields)
    chat, media = body.to_chat(_messages(body), body.reasoning.effort)
    logprobs = body.top_logprobs > 0 or "message.output_text.logprobs" in body.include
    request = Request(
        chat,
        body.to_parameters(),
        CHAT,
        stream=body.stream,
        grammar=body.text.format.to_grammar("text.format") if body.text.format else None,
        logprobs=body.top_logprobs if logprobs else None,
    )
    batches = call.generate(request, media)
    writer = ResponseWriter(_head(call, body), logprobs)
    if body.stream:
        return wire.EventStream(_stream(writer, batches))
    writer.write((await collect(batches))[0])
    return wire.JsonReply(writer.response)


async def _stream(writer: ResponseWriter, batches: Batches) -> AsyncGenerator[bytes, None]:
    async with aclosing(batches):
        async for batch in batches:
            yield writer.write(Choice(0, batch))


def _head(call: Call, body: ResponseBody) -> wire.Json:
    text_format = body.text.format.model_dump(by_alias=True, exclude_none=True) if body.text.format else {}
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": call.model,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "tools": body.tools,
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": {"type": "text"} | text_format | ({"name": "reply"} if "schema" in text_format else {})},
        "store": False,
    }


def _messages(body: ResponseBody) -> list[ChatMessage]:
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not items:
        raise InvalidRequest("`input` is empty.", "input")
    messages = [ChatMessage(role="system", content=body.instructions)] if body.instructions else []
    for index, item in enumerate(items):
        message = _message(item, f"input.{index}")
        if messages and _continues(messages[-1], message):
            last = messages.pop()
            calls = [*(last.tool_calls or ()), *(message.tool_calls or ())]
            message = last.model_copy(update={"content": last.content or message.content, "tool_calls": calls or None})
        messages.append(message)
    return messages


def _continues(last: ChatMessage, message: ChatMessage) -> bool:
    """Whether to merge `message` into `last`.

    This API sends an assistant turn's reasoning, text and tool calls as separate items, but a chat template expects
    them in one message.
    """
    one_text = not (last.content and message.content)
    return last.role == message.role == "assistant" and one_text and message.reasoning_content is None


def _message(item: dict[str, Any], name: str) -> ChatMessage:
    match item.get("type"):
        case None | "message":
            return validate(ChatMessage, item, name)
        case "function_call":
            function = validate(CallItem, item, name)
            return ChatMessage(role="assistant", tool_calls=[PastCall(id=function.call_id, function=function)])
        case "function_call_output":
            result = validate(OutputItem, item, name)
            return ChatMessage(role="tool", tool_call_id=result.call_id, content=result.output)
        case "reasoning":
            reasoning = validate(ReasoningItem, item, name)
            thoughts = reasoning.content or reasoning.summary
            return ChatMessage(role="assistant", reasoning_content="".join(thought.text for thought in thoughts))
    kinds = "message, function_call, function_call_output or reasoning"
    raise InvalidRequest(f"`{name}.type` must be {kinds}.", f"{name}.type")
