"""Separates tool calls from the text around them while a reply is streamed."""

from enum import Enum, auto

from deployments.protocol import ToolCall
from deployments.text.calls.base import CallFormat, Tools


class Expect(Enum):
    ANY = auto()  # text and calls in any order
    EITHER = auto()  # either only calls, or only an answer, which is not searched for calls
    CALLS = auto()
    TEXT = auto()


class CallSplitter:
    """A call is returned once it is complete. A malformed one is returned as text, so that the caller sees it.

    Matching does not release the GIL (`concurrent=False`), because a match takes less time than the engine's thread
    would need to get the GIL back.
    """

    def __init__(self, form: CallFormat, tools: Tools, expect: Expect) -> None:
        self._form = form
        self._tools = tools
        self._expect = expect
        self._pending = ""  # a block, or what may become the start of one
        self._in_block = False
        self._gap = ""  # separators, which are text only if more text follows or no call came
        self._has_text = False
        self._has_calls = False

    def push(self, text: str) -> list[str | ToolCall]:
        self._pending += text
        if self._in_block and not any(end in self._pending[-len(text) - len(end) :] for end in self._form.endings):
            return []
        parts: list[str | ToolCall] = []
        while self._pending:
            if not self._in_block:
                parts.append(self._take_text())
            if not self._in_block or not (block := self._form.block.match(self._pending, concurrent=False)):
                break
            self._pending, self._in_block = self._pending[block.end() :], False
            parts += self._read(block[0])
        return parts

    def finish(self, cut_off: bool) -> list[str | ToolCall]:
        if cut_off and self._pending:  # a call, or what may be the start of one
            return []
        parts: list[str | ToolCall] = self._read(self._pending) if self._in_block else [self._text(self._pending)]
        return parts if self._has_calls else [*parts, self._gap]

    def _take_text(self) -> str:
        """Takes the text before the next block from what is pending."""
        opener = self._form.opener.search(self._pending, partial=True, concurrent=False)
        if self._expect is Expect.EITHER and not (opener and opener.start() == 0):
            self._expect = Expect.TEXT
        if self._expect is Expect.TEXT:
            text, self._pending = self._pending, ""
            return text
        start = opener.start() if opener else len(self._pending)
        text, self._pending = self._pending[:start], self._pending[start:]
        self._in_block = bool(opener and not opener.partial)
        return self._text(text)

    def _read(self, block: str) -> list[str | ToolCall]:
        try:
            calls = self._form.parse(block, self._tools)
        except (ValueError, RecursionError):
            return [self._text(block)]
        self._has_calls = True
        if self._expect is Expect.EITHER:
            self._expect = Expect.CALLS
        return list(calls)

    def _text(self, text: str) -> str:
        words = text.rstrip(self._form.separators)
        if not words:
            self._gap += text
            return ""
        released, self._gap = self._gap + words, text[len(words) :]
        if self._has_calls and not self._has_text:
            released = released.lstrip(self._form.separators)
        self._has_text = True
        return released
