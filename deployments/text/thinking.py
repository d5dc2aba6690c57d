"""Separates a thinking block at the start of a reply from the answer after it."""

from enum import Enum, auto

from deployments.text.stops import unfinished

OPEN, CLOSE = "<think>", "</think>"
GAP = "\n\n"  # between the block and the answer


class Thinking(Enum):
    POSSIBLE = auto()  # the model may open a block
    OPEN = auto()
    OVER = auto()


def thinking_after(prompt: str, begun: str) -> Thinking:
    """Whether the reply starts inside a thinking block, may open one, or is past it.

    `begun` is the start of the reply, if the caller prefilled it. Markers count only there and at the end of the
    prompt, since elsewhere they may be part of a user's text.
    """
    if prompt.rstrip().endswith(OPEN) or begun.rfind(OPEN) > begun.rfind(CLOSE):
        return Thinking.OPEN
    return Thinking.OVER if begun or prompt.rstrip().endswith(CLOSE) else Thinking.POSSIBLE


class ThinkingSplitter:
    """Splits streamed text into reasoning and answer. The newlines around the markers are dropped."""

    def __init__(self, state: Thinking) -> None:
        self._state = state
        self._held = ""
        self._has_thought = False
        self._gap = ""  # the part of GAP that is still to be skipped after the block

    def push(self, text: str) -> tuple[str, str]:
        """Returns the reasoning and the answer that can be sent now that `text` has arrived."""
        text, self._held = self._held + text, ""
        reasoning = ""
        if self._state is Thinking.POSSIBLE:
            text = self._await_block(text)
        if self._state is Thinking.OPEN:
            reasoning, text = self._read_block(text)
        while self._gap and text:
            text, self._gap = (text[1:], self._gap[1:]) if text[0] == self._gap[0] else (text, "")
        return reasoning, text

    def finish(self) -> tuple[str, str]:
        return (self._held.rstrip("\n"), "") if self._state is Thinking.OPEN else ("", self._held)

    def _await_block(self, text: str) -> str:
        start = text.lstrip("\n")
        if start.startswith(OPEN):
            self._state = Thinking.OPEN
            return start.removeprefix(OPEN)
        if OPEN.startswith(start) and len(text) - len(start) <= len(GAP):
            self._held = text
            return ""
        self._state = Thinking.OVER
        return text

    def _read_block(self, text: str) -> tuple[str, str]:
        if not self._has_thought:
            text = text.lstrip("\n")
        thought, closed, answer = text.partition(CLOSE)
        if closed:
            self._state, self._gap = Thinking.OVER, GAP
            return thought.rstrip("\n"), answer
        thought = text[: unfinished(text, CLOSE)].rstrip("\n")
        self._held = text[len(thought) :]
        self._has_thought |= bool(thought)
        return thought, ""
