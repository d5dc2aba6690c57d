"""/v1/chat/completions."""

from pydantic import Field
from starlette.responses import Response

from deployments.api.body import as_object, validate
from deployments.api.call import CurrentCall
from deployments.api.choices import Choice
from deployments.api.conventions import CHAT
from deployments.api.grammars import Format
from deployments.api.ids import new_id
from deployments.api.messages import ChatMessage, ChatOptions, Effort, check_message_count
from deployments.api.openai.common import (
    chunks,
    envelope,
    finish_reason,
    plain_reply,
    token_logprobs,
)
from deployments.api.openai.options import OpenAiOptions
from deployments.api.wire import EventStream, Json
from deployments.protocol import Request, ToolCall
from deployments.protocol.errors import InvalidRequest
from deployments.protocol.parameters import Count


class ChatBody(OpenAiOptions, ChatOptions):
    messages: list[ChatMessage] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Count = 0
    response_format: Format | None = None
    reasoning_effort: Effort | None = Field(None, description="`none` turns thinking off; the others turn it on.")


async def chat_completions(call: CurrentCall) -> Response:
    """Answer a conversation, which may hold images, videos and tools."""
    fields = as_object(call.body)
    check_message_count(fields.get("messages"), "messages", call.settings.limits)
    body = validate(ChatBody, fields)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    chat, media = body.to_chat(body.messages, body.reasoning_effort)
    request = Request(
        chat,
        body.to_parameters(),
        CHAT,
        n=body.n,
        stream=body.stream,
        grammar=body.response_format.to_grammar("response_format") if body.response_format else None,
        logprobs=body.top_logprobs if body.logprobs else None,
    )
    batches = call.generate(request, media)
    writer = Writer(body.logprobs)
    if body.stream:
        return EventStream(chunks(envelope(call, "chatcmpl-", "chat.completion.chunk"), body, batches, writer.deltas))
    return await plain_reply(envelope(call, "chatcmpl-", "chat.completion"), body, batches, writer.whole)


class Writer:
    def __init__(self, logprobs: bool) -> None:
        self.logprobs = logprobs
        self.calls: dict[int, int] = {}  # tool calls so far, for each choice that has begun

    def whole(self, choice: Choice) -> Json:
        calls = [_tool_call(call) for call in choice.calls]
        message: Json = {"role": "assistant", "content": choice.text or (None if calls else "")}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        if calls:
            message["tool_calls"] = calls
        return {"message": message} | self._rest(choice, bool(calls))

    def deltas(self, part: Choice) -> list[Json]:
        deltas = []
        if part.index not in self.calls:
            # The role gets its own chunk, as the openai SDK counts the first chunk's log-probabilities twice.
            opening = {"role": "assistant", "content": ""}
            deltas.append({"index": part.index, "delta": opening, "logprobs": None, "finish_reason": None})
        before = self.calls.get(part.index, 0)
        calls = [{"index": index} | _tool_call(call) for index, call in enumerate(part.calls, before)]
        self.calls[part.index] = before + len(calls)
        delta = {"reasoning_content": part.reasoning, "content": part.text, "tool_calls": calls}
        delta = {key: value for key, value in delta.items() if value}
        if delta or part.finish or self.logprobs:
            deltas.append({"delta": delta} | self._rest(part, self.calls[part.index] > 0))
        return deltas

    def _rest(self, choice: Choice, called: bool) -> Json:
        return {
            "index": choice.index,
            "logprobs": {"content": token_logprobs(choice.tokens)} if self.logprobs else None,
            "finish_reason": finish_reason(choice.finish, called),
        }


def _tool_call(call: ToolCall) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
