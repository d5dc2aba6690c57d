"""Parses one reply: detokenizes it, splits it into reasoning, tool calls and answer, and applies stop strings."""

from collections.abc import Mapping
from dataclasses import dataclass

from deployments.protocol import ToolCall
from deployments.text.calls.drafts import Drafts
from deployments.text.calls.splitter import CallSplitter
from deployments.text.detokenizer import Detokenizer
from deployments.text.stops import StopFilter
from deployments.text.thinking import ThinkingSplitter


@dataclass(frozen=True, slots=True)
class Piece:
    """The output that one token made available.

    Joined together, a reply's pieces are the same however its text was split into tokens.
    """

    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    stopped: bool = False


class Reader:
    """`stop_ids` are special tokens given as stop strings. They produce no text, so `StopFilter` cannot find them."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        thinking: ThinkingSplitter,
        drafts: Drafts | None,
        calls: CallSplitter | None,
        stops: StopFilter,
        stop_ids: Mapping[int, str],
        single_call: bool,
    ) -> None:
        self._detokenizer = detokenizer
        self._thinking = thinking
        self._drafts = drafts
        self._calls = calls
        self._stops = stops
        self._stop_ids = stop_ids
        self._single_call = single_call
        self._stopped = False
        self.may_stop = bool(stops.stops or stop_ids or single_call)  # whether any text could end the reply

    @property
    def stop(self) -> str | None:
        """The stop string that ended the reply, if one did."""
        return self._stops.found

    def push(self, token_id: int) -> Piece:
        if token_id in self._stop_ids:
            piece = self.finish(cut_off=False)
            self._stopped, self._stops.found = True, self._stop_ids[token_id]
            return Piece(piece.text, piece.reasoning, piece.calls, stopped=True)
        reasoning, answer = self._thinking.push(self._detokenizer.push(token_id))
        return self._release(self._think(reasoning, answer), self._split(answer))

    def finish(self, cut_off: bool) -> Piece:
        """Releases what was held back. `cut_off` says that the length limit ended the reply."""
        if self._stopped:
            return Piece(stopped=True)
        reasoning, answer = self._thinking.push(self._detokenizer.finish(cut_off))
        held_reasoning, held_answer = self._thinking.finish()
        answer += held_answer
        reasoning = self._think(reasoning + held_reasoning, answer)
        parts = self._split(answer) + (self._calls.finish(cut_off) if self._calls else [])
        if self._drafts:
            thought, calls = (self._drafts.release(), []) if cut_off else self._drafts.finish()
            reasoning += thought
            parts = [*calls] if calls else parts
        return self._release(reasoning, parts, last=True)

    def _think(self, reasoning: str, answer: str) -> str:
        if self._drafts:
            reasoning = self._drafts.push(reasoning)
            if answer.strip():
                reasoning += self._drafts.release()
                self._drafts = None
        return reasoning

    def _split(self, answer: str) -> list[str | ToolCall]:
        return self._calls.push(answer) if self._calls else [answer]

    def _release(self, reasoning: str, parts: list[str | ToolCall], last: bool = False) -> Piece:
        text = ""
        calls = []
        for part in parts:
            if self._stopped:
                break
            if isinstance(part, str):
                text += self._stops.push(part)
                self._stopped = self._stops.found is not None
            else:
                text += self._stops.flush()
                calls.append(part)
                self._stopped = self._single_call
        if last:
            text += self._stops.flush()
        return Piece(text, reasoning, tuple(calls), self._stopped)
