"""Converts the items of a response's `input` to chat messages."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from deployments.api.body import validate
from deployments.api.messages import CalledFunction, ChatMessage, Content, PastCall
from deployments.api.options import Returned
from deployments.api.tools import Toolbox, numbered
from deployments.api.wire import Json
from deployments.protocol.errors import InvalidRequest


class CallItem(CalledFunction):
    call_id: str
    namespace: str | None = None


class CustomCallItem(Returned):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class OutputItem(Returned):
    call_id: str
    output: Content


class ToolsItem(Returned):
    """Tools that the client's own search has found, or that it adds in the middle of a conversation."""

    call_id: str | None = None
    tools: list[dict[str, Any]]


class Thought(Returned):
    text: str


class ReasoningItem(Returned):
    content: list[Thought] = Field([])
    summary: list[Thought] = Field([])


def loaded_tools(items: list[Json]) -> Iterator[tuple[str, Json]]:
    for path, item in numbered(items, "input"):
        if item.get("type") in ("tool_search_output", "additional_tools"):
            yield from numbered(validate(ToolsItem, item, path).tools, f"{path}.tools")


def to_messages(items: list[Json], toolbox: Toolbox) -> list[ChatMessage]:
    messages: list[ChatMessage] = []
    for path, item in numbered(items, "input"):
        message = _message(item, path, toolbox)
        if message is None:
            continue
        if messages and _continues(messages[-1], message):
            last = messages.pop()
            calls = [*(last.tool_calls or ()), *(message.tool_calls or ())]
            message = last.model_copy(update={"content": last.content or message.content, "tool_calls": calls or None})
        messages.append(message)
    if not messages:
        raise InvalidRequest("`input` is empty.", "input")
    return messages


def _continues(last: ChatMessage, message: ChatMessage) -> bool:
    """Whether to merge `message` into `last`.

    This API sends an assistant turn's reasoning, text and tool calls as separate items, but a chat template expects
    them in one message.
    """
    one_text = not (last.content and message.content)
    return last.role == message.role == "assistant" and one_text and message.reasoning_content is None


def _message(item: Json, path: str, toolbox: Toolbox) -> ChatMessage | None:
    """None for an item that adds nothing to the conversation."""
    kind = item.get("type")
    if kind == "item_reference" or (kind is None and item.keys() == {"id"}):
        raise InvalidRequest(
            f"`{path}` refers to a stored item, but nothing is stored here. Set `store: false`, so that the client "
            "sends whole items (in the Vercel AI SDK, under `providerOptions.openai`).",
            f"{path}.type",
        )
    match kind:
        case None | "message":
            return validate(ChatMessage, item, path)
        case "function_call":
            return _call(validate(CallItem, item, path), toolbox)
        case "custom_tool_call":
            custom = validate(CustomCallItem, item, path)
            return _call(CallItem(**custom.model_dump(), arguments={"input": custom.input}), toolbox)
        case "tool_search_call":
            return _call(validate(CallItem, item | {"name": "tool_search"}, path), toolbox)
        case "function_call_output" | "custom_tool_call_output":
            result = validate(OutputItem, item, path)
            return ChatMessage(role="tool", tool_call_id=result.call_id, content=result.output)
        case "tool_search_output":
            found = validate(ToolsItem, item, path)
            names = ", ".join(str(tool.get("name")) for tool in found.tools) or "none"
            return ChatMessage(role="tool", tool_call_id=found.call_id, content=f"Tools found: {names}")
        case "additional_tools":
            return None
        case "reasoning":  # one from another provider may hold only `encrypted_content`
            reasoning = validate(ReasoningItem, item, path)
            text = "".join(thought.text for thought in reasoning.content or reasoning.summary)
            return ChatMessage(role="assistant", reasoning_content=text) if text else None
    kinds = "message, reasoning, function_call, custom_tool_call or tool_search_call, or the output of such a call"
    raise InvalidRequest(f"`{path}.type` must be {kinds}.", f"{path}.type")


def _call(call: CallItem, toolbox: Toolbox) -> ChatMessage:
    function = CalledFunction(name=toolbox.shown_name(call.name, call.namespace), arguments=call.arguments)
    return ChatMessage(role="assistant", tool_calls=[PastCall(id=call.call_id, function=function)])
