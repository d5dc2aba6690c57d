"""Renders small conversations with a chat template, to see how the model writes its turns."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from deployments.protocol import Message

QUESTION, THOUGHT, ANSWER = "modelyardquestion", "modelyardthought", "modelyardanswer"
ARGUMENTS = {"city": 'Oslo, "the\ncapital"', "days": 3, "exact": True, "units": ["C", "mm"]}
NO_CONTENT: list[Message] = [{"content": ""}, {"content": None}, {"content": "", "reasoning_content": ""}]
TYPES = {"city": "string", "days": "integer", "exact": "boolean", "units": "array"}
TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "modelyard_tool",
        "description": "A forecast",
        "parameters": {
            "type": "object",
            "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()},
            "required": ["city"],
        },
    },
}
TOOL["function"]["parameters"]["properties"]["units"]["items"] = {"type": "string"}


class Probe:
    """A rendering is returned from the end of the user's question on. It is empty if the template refuses it.

    This goes around `apply_chat_template`, which drops `content: None`. DeepSeek V3 writes calls only after that.
    """

    def __init__(self, templates: str | Mapping[str, str], special_tokens: Mapping[str, Any]) -> None:
        named = templates if isinstance(templates, Mapping) else {"default": templates}
        # transformers' sandbox forbids appending to a list, which some of Kimi's templates do to remember a call's id.
        # What they write does not depend on it.
        self._source = (named.get("tool_use") or named.get("default", "")).replace(".append(", ".count(")
        self._special_tokens = special_tokens
        self.calls = cache(self._calls)

    def prompt(self, **variables: Any) -> str:
        return self._after_question([], add_generation_prompt=True, **variables)

    def reply(self, **fields: Any) -> str:
        """An assistant's turn whose content is ANSWER."""
        return self._after_question([{"role": "assistant", "content": ANSWER, **fields}])

    def shows_tools(self) -> bool:
        return any(TOOL["function"]["name"] in text for text in self._renderings([], add_generation_prompt=True))

    def media(self, kind: str) -> str:
        """What the template writes for an image or a video that stands between two texts."""
        parts = [{"type": "text", "text": QUESTION}, {"type": kind}, {"type": "text", "text": ANSWER}]
        between, found, _ = self._render([{"role": "user", "content": parts}]).partition(QUESTION)[2].partition(ANSWER)
        return between if found else ""

    def _calls(self, ids: tuple[str, ...]) -> str:
        """An assistant's turn with a call to TOOL for each id, or for the first alone if the template takes one."""
        for count, arguments, fields in product((len(ids), 1), (ARGUMENTS, json.dumps(ARGUMENTS)), NO_CONTENT):
            function = {"name": TOOL["function"]["name"], "arguments": arguments}
            calls = [{"id": each, "type": "function", "function": function} for each in ids[:count]]
            text = self._after_question([{"role": "assistant", "tool_calls": calls, **fields}])
            if "Oslo" in text and str(ARGUMENTS) not in text:  # the latter is Python's repr: it wanted a string
                return text
        return ""

    def _after_question(self, turns: list[Message], **variables: Any) -> str:
        return next(self._renderings(turns, **variables), "").rpartition(QUESTION)[2]

    def _renderings(self, turns: list[Message], **variables: Any) -> Iterator[str]:
        for tools, as_parts in product(([TOOL], None), (False, True)):
            messages = [{"role": "user", "content": QUESTION}, *turns]
            if as_parts:
                messages = [each | {"content": [{"type": "text", "text": each["content"] or ""}]} for each in messages]
            if QUESTION in (text := self._render(messages, tools=tools, **variables)):
                yield text

    def _render(self, messages: list[Message], **variables: Any) -> str:
        with suppress(Exception):  # a template is a program, and fails in any way on input that it did not expect
            variables = {**self._special_tokens, **variables}
            return render_jinja_template([messages], chat_template=self._source, **variables)[0][0]
        return ""
