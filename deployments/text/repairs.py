"""Rearrangements of a conversation, for chat templates that take less than OpenAI's API does.

None of them loses any text, or changes the order of images and videos.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from deployments.protocol import Message
from deployments.text.calls.base import CallFormat
from deployments.text.history import Part, parts_of, text_of


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]]
    form: CallFormat | None


Repair = Callable[[Conversation], Conversation]


def complete_tools(chat: Conversation) -> Conversation:
    """Adds the keys that OpenAI's API lets a tool omit, and that many templates read without looking."""

    def complete(function: dict[str, Any]) -> dict[str, Any]:
        schema = {"type": "object", "properties": {}} | (function.get("parameters") or {})
        if isinstance(listed := schema["properties"], dict):
            schema["properties"] = {
                key: value | {"description": value.get("description", "")} if isinstance(value, dict) else value
                for key, value in listed.items()
            }
        return function | {"description": function.get("description", ""), "parameters": schema}

    return replace(chat, tools=[tool | {"function": complete(tool["function"])} for tool in chat.tools])


def describe_tools(chat: Conversation) -> Conversation:
    """Moves the tools into the system message."""
    if not (chat.tools and chat.form):
        return chat
    sections = ["## Tools\nYou can call the tools below."]
    for function in (tool["function"] for tool in chat.tools):
        schema = json.dumps(function.get("parameters") or {}, ensure_ascii=False)
        sections.append(
            f"### {function['name']}\nDescription: {function.get('description', '')}\n\nParameters: {schema}"
        )
    example = chat.form.write([("tool_name", {"parameter_name": "value"})]).strip()
    sections.append(f"Write a call in exactly this form, with arguments that fit the tool's parameters:\n{example}")
    description = {"role": "system", "content": "\n\n".join(sections)}
    first, *rest = chat.messages
    opening = [_join([first, description])] if first["role"] == "system" else [description, first]
    return replace(chat, messages=opening + rest, tools=[])


def merge_system(chat: Conversation) -> Conversation:
    """Merges all system messages into one, at the start."""
    system = [message for message in chat.messages if message["role"] == "system"]
    if not system or any(part["type"] != "text" for message in system for part in parts_of(message)):
        return chat
    merged = {"role": "system", "content": "\n\n".join(text_of(message, {}) for message in system)}
    return replace(chat, messages=[merged, *(message for message in chat.messages if message["role"] != "system")])


def system_as_user(chat: Conversation) -> Conversation:
    return _each(chat, "system", lambda message: message | {"role": "user"})


def calls_as_text(chat: Conversation) -> Conversation:
    def write(message: Message) -> Message:
        functions = [call["function"] for call in message.get("tool_calls", ())]
        if not functions:
            return message
        if chat.form:
            text = chat.form.write([(each["name"], each["arguments"]) for each in functions]).strip()
        else:
            text = "\n".join(f"Tool call: {json.dumps(each, ensure_ascii=False)}" for each in functions)
        return _join([_without(message, "tool_calls"), {"content": text}])

    return replace(chat, messages=list(map(write, chat.messages)))


def results_as_user(chat: Conversation) -> Conversation:
    def write(message: Message) -> Message:
        return _join([{"role": "user", "content": f"Result of {message.get('name', 'the tool')}:"}, message], "\n")

    return _each(chat, "tool", write)


def split_text_from_calls(chat: Conversation) -> Conversation:
    messages = []
    for message in chat.messages:
        if message["content"] and "tool_calls" in message:
            messages += [_without(message, "tool_calls", "reasoning_content"), message | {"content": ""}]
        else:
            messages.append(message)
    return replace(chat, messages=messages)


def split_calls(chat: Conversation) -> Conversation:
    """Gives each call a turn of its own, just before its result: gpt-oss takes a result to be the last call's."""
    messages: list[Message] = []
    waiting: list[dict[str, Any]] = []  # the calls of `turn` that have no place yet
    turn: Message = {}

    def place(calls: list[dict[str, Any]]) -> None:
        nonlocal turn
        for call in calls:
            waiting.remove(call)
            messages.append(turn | {"tool_calls": [call]})
            turn = {"role": turn["role"], "content": ""}

    for message in chat.messages:
        if message["role"] == "tool":
            place([call for call in waiting if call["id"] == message.get("tool_call_id")][:1] or waiting[:1])
        else:
            place(list(waiting))
        if "tool_calls" in message:
            turn, waiting = message, list(message["tool_calls"])
        else:
            messages.append(message)
    place(list(waiting))
    return replace(chat, messages=messages)


def alternate(chat: Conversation) -> Conversation:
    """Makes the user speak first, drops empty turns, and joins those in a row that have the same speaker."""
    *earlier, last = chat.messages
    spoken = [each for each in earlier if each["content"] or each["role"] == "tool" or "tool_calls" in each]
    messages = []
    for role, group in groupby([*spoken, last], key=lambda message: message["role"]):
        turns = list(group)
        messages += [_join(turns)] if role in ("user", "assistant") else turns
    first = next((index for index, each in enumerate(messages) if each["role"] != "system"), None)
    if first is not None and messages[first]["role"] != "user":
        messages.insert(first, {"role": "user", "content": " "})  # some templates refuse an empty text
    return replace(chat, messages=messages)


def add_empty_thinking(chat: Conversation) -> Conversation:
    return _each(chat, "assistant", lambda message: {"reasoning_content": ""} | message)


# In the order in which they are applied.
REPAIRS: tuple[Repair, ...] = (
    complete_tools,
    describe_tools,
    merge_system,
    system_as_user,
    calls_as_text,
    results_as_user,
    alternate,
    split_text_from_calls,
    split_calls,
    add_empty_thinking,
)
# Those that take a conversation furthest from what the model was trained on come first.
WORST_FIRST: tuple[Repair, ...] = (
    describe_tools,
    calls_as_text,
    results_as_user,
    system_as_user,
    split_calls,
    split_text_from_calls,
    alternate,
    merge_system,
    add_empty_thinking,
    complete_tools,
)


def _each(chat: Conversation, role: str, change: Callable[[Message], Message]) -> Conversation:
    return replace(chat, messages=[change(each) if each["role"] == role else each for each in chat.messages])


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _join(messages: list[Message], separator: str = "\n\n") -> Message:
    """One message with the role of the first, and the content, thinking and calls of all."""
    if len(messages) == 1:
        return messages[0]
    parts: list[Part] = []
    for kind, group in groupby((part for each in messages for part in parts_of(each)), lambda part: part["type"]):
        run = list(group)
        parts += [{"type": kind, "text": separator.join(part["text"] for part in run)}] if kind == "text" else run
    has_media = any(part["type"] != "text" for part in parts)
    joined = messages[0] | {"content": parts if has_media else "".join(part["text"] for part in parts)}
    if thoughts := [each["reasoning_content"] for each in messages if each.get("reasoning_content")]:
        joined["reasoning_content"] = separator.join(thoughts)
    if calls := [call for each in messages for call in each.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    return joined
