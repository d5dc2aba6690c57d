"""A conversation in one normal form, and the spellings of it to try on a chat template.

Templates differ in the spelling that they expect, and few of them raise an error when they get another.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from itertools import count, product
from typing import Any, Literal

from deployments.protocol import Message

Part = dict[str, Any]
ContentFormat = Literal["given", "parts", "string"]


def normalise(messages: list[Message], call_id: Callable[[str, int], str | None]) -> list[Message]:
    """Gives each call an id and a mapping of arguments, and each result the id and the name of its call.

    `call_id` gives the id that the model expects for a call's name and index, or None to keep the caller's.
    """
    normal = []
    indices = count()
    unanswered: list[tuple[str | None, dict[str, Any]]] = []  # the caller's id for a call, and the call
    for given in messages:
        # Drop an empty `tool_calls`: templates test whether the key exists, not whether it holds a call.
        message = {key: value for key, value in given.items() if value is not None and key != "tool_calls"}
        message["content"] = given.get("content") or ""
        if given["role"] == "developer":
            message["role"] = "system"
        if given.get("tool_calls"):
            unanswered = [(call.get("id"), _normal_call(call, next(indices), call_id)) for call in given["tool_calls"]]
            message["tool_calls"] = [call for _, call in unanswered]
        if given["role"] == "tool":
            wanted = given.get("tool_call_id")
            if answered := next((each for each in unanswered if wanted in (None, each[0])), None):
                unanswered.remove(answered)
                message = {"name": answered[1]["function"]["name"]} | message | {"tool_call_id": answered[1]["id"]}
        normal.append(message)
    return normal


def spellings(messages: list[Message], placeholders: Mapping[str, str]) -> Iterator[list[Message]]:
    """Yields the messages with their content and tool arguments in each format, the most likely to work first.

    The template of a model with `placeholders` for media usually accepts content as a list of parts.
    """
    formats: tuple[ContentFormat, ...] = ("given", "parts", "string") if placeholders else ("string", "parts")
    seen = []
    for as_text, form in product((False, True), formats):
        spelled = [
            _with_content(_arguments_as_text(each) if as_text else each, form, placeholders) for each in messages
        ]
        if spelled not in seen:
            seen.append(spelled)
            yield spelled


def parts_of(message: Message) -> list[Part]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text_of(message: Message, placeholders: Mapping[str, str]) -> str:
    return "\n".join(
        part["text"] if part["type"] == "text" else placeholders.get(part["type"], "") for part in parts_of(message)
    )


def _normal_call(call: dict[str, Any], index: int, call_id: Callable[[str, int], str | None]) -> dict[str, Any]:
    identifier = call_id(call["function"]["name"], index) or call.get("id") or f"call{index:05}"
    return _with_arguments({"type": "function"} | call | {"id": identifier}, _read_arguments(call))


def _read_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Clients send back what a model wrote, even if it was cut off. Templates need a mapping, so that goes in one."""
    given = call["function"].get("arguments") or {}
    try:
        arguments = json.loads(given.strip() or "{}", strict=False) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        arguments = given
    return (arguments or {}) if isinstance(arguments, dict | None) else {"malformed_arguments": given}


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
