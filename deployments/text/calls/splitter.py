"""Separates the tool calls in an answer from the text around them while it is streamed."""

from enum import Enum, auto

from deployments.protocol import ToolCall
from deployments.text.calls.base import CallFormat, Tools
from deployments.text.calls.scanner import Block, CallScanner


class Expect(Enum):
    ANY = auto()  # text and calls in any order
    EITHER = auto()  # either only calls, or only an answer, which is not searched for calls
    CALLS = auto()
    TEXT = auto()


class CallSplitter:
    """A call is returned once it is complete. A malformed one is returned as text, so that the caller sees it."""

    def __init__(self, form: CallFormat, tools: Tools, expect: Expect, strict: bool = False) -> None:
        self._scanner = CallScanner(form, tools, strict)
        self._separators = form.separators
        self._expect = expect
        self._gap = ""  # separators, which are text only if more text follows or no call came
        self._has_text = False
        self._has_calls = False

    def push(self, text: str) -> list[str | ToolCall]:
        return [text] if self._expect is Expect.TEXT else self._sort(self._scanner.push(text))

    def finish(self, cut_off: bool) -> list[str | ToolCall]:
        if self._expect is Expect.TEXT:
            return []
        parts = self._sort(self._scanner.finish(cut_off))
        return parts if self._has_calls else [*parts, self._gap]

    def _sort(self, found: list[str | Block]) -> list[str | ToolCall]:
        parts: list[str | ToolCall] = []
        for index, part in enumerate(found):
            if isinstance(part, Block):
                parts += part.calls
                self._has_calls = True
            elif self._expect is Expect.EITHER and not self._has_calls and part.strip(self._separators):
                rest = [each.text if isinstance(each, Block) else each for each in found[index:]]
                self._expect, gap, self._gap = Expect.TEXT, self._gap, ""
                return ["".join([gap, *rest, self._scanner.held])]
            else:
                parts.append(self._text(part))
        return parts

    def _text(self, text: str) -> str:
        words = text.rstrip(self._separators)
        if not words:
            self._gap += text
            return ""
        released, self._gap = self._gap + words, text[len(words) :]
        if self._has_calls and not self._has_text:
            released = released.lstrip(self._separators)
        self._has_text = True
        return released
