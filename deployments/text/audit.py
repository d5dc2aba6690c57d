"""Detects content that a chat template would silently drop.

It renders a copy of the conversation in which every text is replaced by a unique mark, and looks for each mark in the
result.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from deployments.protocol import Message
from deployments.protocol.errors import InvalidRequest

# A mark that follows a key in single quotes does not count. It was printed by Python's repr, because the template
# treated a list or a mapping as a string.
MARK = re.compile(r"(?<!'text': ')(?<!'key': ')modelyardmark\d+x")


class Audit:
    def __init__(self, messages: list[Message], tools: list[dict[str, Any]], placeholders: Mapping[str, str]) -> None:
        self._placeholders = placeholders
        self._meanings: dict[str, tuple[str, str]] = {}  # for each mark: what it replaced, and its request field
        self._media: Counter[str] = Counter()
        self.tools = [self._mark_tool(tool) for tool in tools]
        self.messages = [self._mark_message(message) for message in messages]

    def check(self, rendered: str) -> None:
        shown = set(MARK.findall(rendered))
        for mark, (meaning, param) in self._meanings.items():
            if mark not in shown:
                raise InvalidRequest(f"this model's chat template ignores {meaning}", param)
        for kind, count in self._media.items():
            if kind not in self._placeholders or rendered.count(self._placeholders[kind]) < count:
                raise InvalidRequest(f"this model's chat template has no place for this {kind}", "messages")

    def _mark(self, meaning: str, param: str = "messages") -> str:
        mark = f"modelyardmark{len(self._meanings)}x"
        self._meanings[mark] = meaning, param
        return mark

    def _mark_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        return tool | {"function": tool["function"] | {"name": self._mark("tools, so it cannot call them", "tools")}}

    def _mark_message(self, message: Message) -> Message:
        meaning = f"the content of a message with the role '{message['role']}'"
        content = message["content"]
        if isinstance(content, str):
            media = "".join(mark * content.count(mark) for mark in self._placeholders.values())
            marked = message | {"content": content and media + self._mark(meaning)}
        else:
            self._media.update(part["type"] for part in content if part["type"] != "text")
            parts = [part | {"text": self._mark(meaning)} if part.get("text") else part for part in content]
            marked = message | {"content": parts}
        if message.get("reasoning_content"):  # templates drop earlier thinking on purpose, so it gets no mark
            marked["reasoning_content"] = "thinking"
        if "tool_calls" in message:
            marked["tool_calls"] = [self._mark_call(call) for call in message["tool_calls"]]
        return marked

    def _mark_call(self, call: dict[str, Any]) -> dict[str, Any]:
        marked = {"key": self._mark("the tool calls in earlier messages")}
        arguments = json.dumps(marked) if isinstance(call["function"]["arguments"], str) else marked
        return call | {"function": call["function"] | {"arguments": arguments}}
