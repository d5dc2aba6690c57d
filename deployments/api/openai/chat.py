"""/v1/chat/completions."""

from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import Field
from starlette.responses import Response

from deployments.api.body import as_object, validate
from deployments.api.call import Call, CurrentCall
from deployments.api.choices import Choice
from deployments.api.conventions import CHAT
from deployments.api.ids import new_id
from deployments.api.messages import ChatMessage, ChatOptions, check_message_count
from deployments.api.openai.common import chunks, envelope, finish_reason, plain_reply, token_logprobs
from deployments.api.openai.options import ChoicesOptions
from deployments.api.thinking import Effort, Reasoning, Thinking, Verbosity, thinking_variables
from deployments.api.tools import Toolbox, custom_input, numbered
from deployments.api.wire import EventStream, Json
from deployments.protocol import MediaSource, Request, ToolCall
from deployments.protocol.errors import InvalidRequest
from deployments.protocol.parameters import Count


class ChatBody(ChoicesOptions, ChatOptions):
    # The chat template decides which special tokens a prompt has.
    ignored_values: ClassVar = ChoicesOptions.ignored_values | {"add_special_tokens": (False,)}

    messages: list[ChatMessage] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Count = 0
    reasoning_effort: Effort | None = Field(None, description="`none` turns thinking off; the others turn it on.")
    reasoning: Reasoning = Field(Reasoning(), description="Its `effort` is the same as `reasoning_effort`.")
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool = Field(True, description="False leaves the model's thinking out of the reply.")
    verbosity: Verbosity | None = None
    functions: list[dict[str, Any]] = Field([], description="The older form of `tools`, answered by `function_call`.")
    function_call: Literal["none", "auto"] | dict[str, Any] | None = Field(None, description="As `tool_choice`.")

    @cached_property
    def toolbox(self) -> Toolbox:
        if self.tools and self.functions:
            raise InvalidRequest("Send `tools` or `functions`, not both.", "functions")
        return Toolbox(numbered(self.functions, "functions") if self.functions else numbered(self.tools, "tools"))


async def chat_completions(call: CurrentCall) -> Response:
    """Answer a conversation, which may hold images, videos and tools."""
    body, request, media = read_chat(call)
    batches = call.generate(request, media)
    writer = Writer(body)
    if body.stream:
        return EventStream(chunks(envelope(call, "chatcmpl-", "chat.completion.chunk"), body, batches, writer.deltas))
    return await plain_reply(envelope(call, "chatcmpl-", "chat.completion"), body, batches, writer.whole)


def read_chat(call: Call) -> tuple[ChatBody, Request, list[MediaSource]]:
    fields = as_object(call.body)
    check_message_count(fields.get("messages"), "messages", call.settings.limits)
    body = validate(ChatBody, fields)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    if body.function_call is not None:
        body = body.model_copy(update={"tool_choice": body.function_call})
    if body.functions:  # the reply has room for one call
        body = body.model_copy(update={"parallel_tool_calls": False})
    switch = body.thinking.enabled if body.thinking else body.enable_thinking
    thinking = thinking_variables(body.reasoning_effort or body.reasoning.effort, switch)
    chat, media = body.to_chat(body.messages, verbosity=body.verbosity, **thinking)
    logprobs = body.top_logprobs if body.logprobs else None
    return body, body.to_request(chat, CHAT, body.response_format, logprobs=logprobs), media


class Writer:
    def __init__(self, body: ChatBody) -> None:
        self.body = body
        self.calls: dict[int, int] = {}  # tool calls so far, for each choice that has begun

    def whole(self, choice: Choice) -> Json:
        calls = [self._tool_call(call) for call in choice.calls]
        message = {"role": "assistant", "content": None if calls else ""} | self._content(choice, calls)
        return {"message": message} | self._rest(choice, bool(calls))

    def deltas(self, part: Choice) -> list[Json]:
        deltas = []
        if part.index not in self.calls:
            # The role gets its own chunk, as the openai SDK counts the first chunk's log-probabilities twice.
            opening = {"role": "assistant", "content": ""}
            deltas.append({"index": part.index, "delta": opening, "logprobs": None, "finish_reason": None})
        before = self.calls.get(part.index, 0)
        calls = [{"index": index} | self._tool_call(call) for index, call in enumerate(part.calls, before)]
        self.calls[part.index] = before + len(calls)
        delta = self._content(part, calls)
        if delta or part.finish or self.body.logprobs:
            deltas.append({"delta": delta} | self._rest(part, self.calls[part.index] > 0))
        return deltas

    def _content(self, choice: Choice, calls: list[Json]) -> Json:
        content: Json = {
            "reasoning_content": choice.reasoning if self.body.include_reasoning else "",
            "content": choice.text + self.body.ending(choice.finish),
        }
        if calls:
            content |= {"function_call": calls[0]["function"]} if self.body.functions else {"tool_calls": calls}
        return {key: value for key, value in content.items() if value}

    def _rest(self, choice: Choice, called: bool) -> Json:
        reason = finish_reason(choice.finish, called)
        return {
            "index": choice.index,
            "logprobs": {"content": token_logprobs(choice.tokens)} if self.body.logprobs else None,
            "finish_reason": "function_call" if reason == "tool_calls" and self.body.functions else reason,
        }

    def _tool_call(self, call: ToolCall) -> Json:
        if self.body.toolbox.called(call.name).kind == "custom" and not self.body.functions:
            custom = {"name": call.name, "input": custom_input(call.arguments)}
            return {"id": new_id("call_"), "type": "custom", "custom": custom}
        return {"id": new_id("call_"), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
