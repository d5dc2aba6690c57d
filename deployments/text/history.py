"""The spellings of one conversation. Templates disagree on which they read, and few complain about the others."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import Any, Literal

from deployments.protocol import Message
from deployments.protocol.errors import InvalidRequest

Part = dict[str, Any]
ReplyFormat = Literal["given", "parts", "string"]


def arrangements(messages: list[Message]) -> Iterator[list[Message]]:
    """The turns as they are, then rearranged for templates that are stricter about what comes where."""
    given = [_normalise(message) for message in messages]
    merged = _merge_system(given)
    return _distinct([given, merged, _split_calls(given), _split_calls(merged)])


def spellings(messages: list[Message], placeholders: Mapping[str, str]) -> Iterator[list[Message]]:
    """The likeliest first. A model with `placeholders` for media usually has a template that knows parts."""
    shapes: tuple[ReplyFormat, ...] = ("given", "parts", "string") if placeholders else ("string", "parts")
    return _distinct(
        [_shape(_arguments_as_text(message) if as_text else message, shape, placeholders) for message in messages]
        for as_text, shape in product((False, True), shapes)
    )


def parts_of(message: Message) -> list[Part]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text_of(message: Message, placeholders: Mapping[str, str]) -> str:
    return "\n".join(
        part["text"] if part["type"] == "text" else placeholders.get(part["type"], "") for part in parts_of(message)
    )


def _distinct(conversations: Iterable[list[Message]]) -> Iterator[list[Message]]:
    seen = []
    for conversation in conversations:
        if conversation not in seen:
            seen.append(conversation)
            yield conversation


def _normalise(message: Message) -> Message:
    # Templates ask whether the key `tool_calls` is there, not whether it holds a call.
    normal = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    normal["content"] = message.get("content") or ""
    if message["role"] == "developer":
        normal["role"] = "system"
    if calls := message.get("tool_calls"):
        normal["tool_calls"] = [_with_arguments({"type": "function"} | call, _read_arguments(call)) for call in calls]
    return normal


def _read_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    try:
        arguments = json.loads(arguments.strip() or "{}", strict=False) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = ""
    if not isinstance(arguments, dict | None):
        name = call["function"]["name"]
        raise InvalidRequest(f"the arguments of the earlier call to '{name}' are not a JSON object", "messages")
    return arguments or {}


def _with_arguments(call: dict[str, Any], arguments: dict[str, Any] | str) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": arguments}}


def _arguments_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        _with_arguments(call, json.dumps(call["function"]["arguments"], ensure_ascii=False))
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _shape(message: Message, shape: ReplyFormat, placeholders: Mapping[str, str]) -> Message:
    if shape == "string":
        return message | {"content": text_of(message, placeholders)}
    if shape == "parts":
        return message | {"content": parts_of(message) or [{"type": "text", "text": ""}]}
    return message


def _merge_system(messages: list[Message]) -> list[Message]:
    """One system message, at the start."""
    system = [message for message in messages if message["role"] == "system"]
    if not system or any(part["type"] != "text" for message in system for part in parts_of(message)):
        return messages
    merged = {"role": "system", "content": "\n\n".join(text_of(message, {}) for message in system)}
    return [merged, *(message for message in messages if message["role"] != "system")]


def _split_calls(messages: list[Message]) -> list[Message]:
    """A turn each for an assistant's words and for every call it made: Llama 3 takes no more in one."""
    split = []
    for message in messages:
        if message["content"] or "tool_calls" not in message:
            split.append({key: value for key, value in message.items() if key != "tool_calls"})
        split += [message | {"content": "", "tool_calls": [call]} for call in message.get("tool_calls", ())]
    return split
