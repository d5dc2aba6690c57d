"""Finds tool calls in text that arrives in pieces."""

from dataclasses import dataclass

import regex

from deployments.protocol import ToolCall
from deployments.text.calls.base import END, CallFormat, Tools

MENTION = regex.compile(r"(?<=(?:\A|[\s(])`)")  # the start of inline code: what follows is talked about, not called
CONTEXT = 2  # characters of earlier text that a pattern may look behind at
# A long call is matched again only when a character arrives that can end it. Otherwise every token would cost a match
# of all the text before it.
SHORT, ENDINGS = 256, frozenset(">}]")


@dataclass(frozen=True)
class Block:
    """Text that is not prose: calls, or with none, a marker that closes them or a call that was cut off."""

    text: str
    calls: tuple[ToolCall, ...] = ()


class CallScanner:
    """Returns all the text that it is given, as prose and blocks. A malformed call is prose.

    Matching does not release the GIL (`concurrent=False`), because a match takes less time than the engine's thread
    would need to get the GIL back.
    """

    def __init__(self, form: CallFormat, tools: Tools, strict: bool = False) -> None:
        self._form = form
        self._tools = tools
        # A grammar takes hold at the trigger. A call in a looser spelling has escaped it, and may not fit its schema.
        self._needed = form.trigger if strict else ""
        self._before = ""
        self._after_call = False
        self.held = ""  # what may be the start of a block

    def push(self, text: str) -> list[str | Block]:
        is_long = len(self.held) > SHORT
        self.held += text
        return [] if is_long and ENDINGS.isdisjoint(text) else self._scan(ended=False)

    def finish(self, cut_off: bool) -> list[str | Block]:
        parts = self._scan(ended=False)
        if not self.held:
            return parts
        if not cut_off or MENTION.match(self._before, len(self._before)):
            return parts + self._scan(ended=True)
        unfinished, self.held = Block(self.held), ""
        return [*parts, unfinished]

    def _scan(self, ended: bool) -> list[str | Block]:
        text = self._before + self.held
        stop = len(text)
        subject = text + END if ended else text
        parts: list[str | Block] = []
        start = position = len(self._before)  # prose runs from `start` to `position`
        while position < stop:
            match = self._match(subject, position, ended) if text[position] in self._form.initials else None
            if match is None:
                self._after_call &= text[position].isspace()
                position += 1
            elif match.partial:
                break
            else:
                parts += [text[start:position], self._read(match)]
                start = position = match.end()
        self._before, self.held = text[max(0, position - CONTEXT) : position], text[position:]
        return [part for part in (*parts, text[start:position]) if part]

    def _match(self, text: str, position: int, ended: bool) -> regex.Match[str] | None:
        patterns = [self._form.call, self._form.trailer] if self._after_call else [self._form.call]
        matches = (each.match(text, position, partial=not ended, concurrent=False) for each in patterns if each)
        return next(filter(None, matches), None)

    def _read(self, match: regex.Match[str]) -> str | Block:
        self._after_call = False
        if match.re is self._form.trailer:
            return Block(match[0])
        if self._needed not in match[0] or MENTION.match(match.string, match.start()):
            return match[0]
        try:
            calls = self._form.parse(match, self._tools)
        except (ValueError, RecursionError):
            return match[0]
        self._after_call, self._needed = True, ""
        return Block(match[0], tuple(calls))
