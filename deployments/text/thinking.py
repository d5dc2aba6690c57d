"""Separates a model's thinking from its answer, and removes the markers around both."""

import regex

from deployments.text.markers import TAG, Markers, Thinking
from deployments.text.stops import unfinished

GAP = "\n\n"  # at most this is dropped between the thinking and the answer
# gpt-oss's template shows only the first of the headers that its messages to the user can have.
HARMONY_ANSWER = "<|channel|>final<|message|>"
HARMONY_HEADERS = r"<\|channel\|>(?:final|commentary)(?: ?(?:<\|constrain\|>)? ?\w+)?<\|message\|>"


class ThinkingSplitter:
    """Splits streamed text into reasoning and answer. The newlines around the markers are dropped."""

    def __init__(self, markers: Markers, state: Thinking, one_message: bool = False) -> None:
        """`one_message` says that a grammar shapes the whole answer, so any marker inside it is data."""
        self._markers = markers
        self._one_message = one_message
        self._state = state
        self._held = ""
        self._has_thought = False
        self._separator = ""  # a newline, once a message of the answer has ended and until the next has text
        self._gap = ""  # the part of GAP that is still to be skipped

    def push(self, text: str) -> tuple[str, str]:
        """Returns the reasoning and the answer that can be sent now that `text` has arrived."""
        text, self._held = self._held + text, ""
        reasoning = answer = ""
        while text:
            if self._gap:
                text, self._gap = (text[1:], self._gap[1:]) if text[0] == self._gap[0] else (text, "")
            elif self._state is Thinking.OPEN:
                thought, text = self._read_thought(text)
                reasoning += thought
            elif self._state is Thinking.ANSWERING:
                words, text = self._read_answer(text)
                if words:
                    answer += self._separator + words
                    self._separator = ""
                if self._state is not Thinking.ANSWERING:
                    self._separator = "\n"
            else:
                text = self._await_marker(text)
        return reasoning, answer

    def finish(self) -> tuple[str, str]:
        held, markers = self._held, self._markers
        if self._state is Thinking.OPEN:
            return "" if _has_begun(markers.close, held.lstrip("\n")) else held.rstrip("\n"), ""
        ours = (markers.open, markers.close, markers.answer_open, markers.answer_close)
        if not held or any(_has_begun(marker.strip(), held.strip()) for marker in ours):
            return "", ""
        return "", self._separator + held

    def _await_marker(self, text: str) -> str:
        """Reads the marker that may start a reply or its answer. Returns the text after it."""
        markers = self._markers
        answer_open = markers.answer_open.strip(" ").lstrip()
        options = [
            (HARMONY_HEADERS if answer_open == HARMONY_ANSWER else regex.escape(answer_open), Thinking.ANSWERING)
        ]
        if self._state is Thinking.POSSIBLE:  # some models close a block that nobody opened, to skip their thinking
            options += [
                (regex.escape(markers.open.strip()), Thinking.OPEN),
                (regex.escape(markers.close), Thinking.OVER),
            ]
        for marker, state in options:
            if marker and (match := regex.match(rf"\s{{0,2}}{marker}", text, partial=True, concurrent=False)):
                if match.partial:
                    self._held = text
                    return ""
                self._enter(state)
                return text[match.end() :]
        self._state = Thinking.ANSWERING
        return text

    def _enter(self, state: Thinking) -> None:
        self._state = Thinking.POSSIBLE if state is Thinking.OVER and self._markers.has_messages else state
        self._gap = GAP if state is Thinking.OVER else ""

    def _read_thought(self, text: str) -> tuple[str, str]:
        if not self._has_thought:
            text = text.lstrip("\n")
        thought, closed, rest = text.partition(self._markers.close)
        if closed:
            self._enter(Thinking.OVER)
            self._has_thought |= bool(thought)
            return thought.rstrip("\n"), rest
        thought = text[: unfinished(text, self._markers.close)].rstrip("\n")
        self._held = text[len(thought) :]
        self._has_thought |= bool(thought)
        return thought, ""

    def _read_answer(self, text: str) -> tuple[str, str]:
        if self._one_message:
            return text, ""
        markers = self._markers
        cut = len(text)
        if markers.has_messages:
            words, closed, rest = text.partition(markers.close)
            if closed:
                self._enter(Thinking.OVER)
                return words, rest
            cut = unfinished(text, markers.close)
        if markers.answer_close:  # it is a marker only at the very end, so it is held even when it is whole
            cut = min(cut, unfinished(text, markers.answer_close + "\0"))
        self._held = text[cut:]
        return text[:cut], ""


def _has_begun(marker: str, text: str) -> bool:
    """Whether the text is the start of the marker, and has the whole of its first tag."""
    return marker.startswith(text) and TAG.match(text) is not None
