"""Equivalent formats of one conversation, to try on a chat template.

Templates differ in the format that they expect, and few of them raise an error when they get another.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import Any, Literal

from deployments.protocol import Message
from deployments.protocol.errors import InvalidRequest

Part = dict[str, Any]
ContentFormat = Literal["given", "parts", "string"]


def arrangements(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields the messages as given, then rearranged for templates that are stricter about their order."""
    given = [_normalise(message) for message in messages]
    merged = _merge_system(given)
    return _distinct([given, merged, _split_calls(given), _split_calls(merged)])


def spellings(messages: list[Message], placeholders: Mapping[str, str]) -> Iterator[list[Message]]:
    """Yields the messages with their content and tool arguments in each format, the most likely to work first.

    The template of a model with `placeholders` for media usually accepts content as a list of parts.
    """
    formats: tuple[ContentFormat, ...] = ("given", "parts", "string") if placeholders else ("string", "parts")
    return _distinct(
        [_with_content(_arguments_as_text(message) if as_text else message, form, placeholders) for message in messages]
        for as_text, form in product((False, True), formats)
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
    # Drop an empty `tool_calls`: templates test whether the key exists, not whether it holds a call.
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


def _with_content(message: Message, form: ContentFormat, placeholders: Mapping[str, str]) -> Message:
    if form == "string":
        return message | {"content": text_of(message, placeholders)}
    if form == "parts":
        return message | {"content": parts_of(message) or [{"type": "text", "text": ""}]}
    return message


def _merge_system(messages: list[Message]) -> list[Message]:
    """Merges all system messages into one, at the start."""
    system = [message for message in messages if message["role"] == "system"]
    if not system or any(part["type"] != "text" for message in system for part in parts_of(message)):
        return messages
    merged = {"role": "system", "content": "\n\n".join(text_of(message, {}) for message in system)}
    return [merged, *(message for message in messages if message["role"] != "system")]


def _split_calls(messages: list[Message]) -> list[Message]:
    """Puts an assistant's text and each of its tool calls in a separate message, as Llama 3's template requires."""
    split = []
    for message in messages:
        if message["content"] or "tool_calls" not in message:
            split.append({key: value for key, value in message.items() if key != "tool_calls"})
        split += [message | {"content": "", "tool_calls": [call]} for call in message.get("tool_calls", ())]
    return split
