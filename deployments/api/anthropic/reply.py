"""Builds a message of Anthropic's API, and emits a stream event for each change to it."""

from itertools import groupby
from typing import Any

from deployments.api import wire
from deployments.api.anthropic.request import Task
from deployments.api.anthropic.signatures import sign
from deployments.api.ids import new_id
from deployments.api.tools import parse_arguments
from deployments.api.wire import Json
from deployments.protocol import Event, Finish, ToolCall


class MessageWriter:
    """A plain reply is `message` after the last write, so it always equals the result of streaming."""

    def __init__(self, model: str, task: Task) -> None:
        self._task = task
        self._content: list[Json] = []
        self.message: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self.message |= {"content": self._content, "stop_reason": None, "stop_sequence": None}
        self._omits_thinking = task.body.thinking.display == "omitted"
        self._open_kind: str | None = None  # "text" or "thinking", while the last block is being written
        self._pieces: list[str] = []  # of that block
        self._events: list[bytes] = []

    def write(self, batch: list[Event]) -> bytes:
        """Returns the stream's events for this batch. Neighbouring tokens of one block share an event."""
        if "usage" not in self.message:
            self.message["usage"] = self._usage(batch[0], 0)
            self._emit("message_start", message=self.message)
        pieces: list[tuple[str, Any]] = []
        for event in batch:
            pieces += [(kind, text) for kind, text in (("thinking", event.reasoning), ("text", event.text)) if text]
            pieces += [("tool_use", call) for call in event.calls]
        for kind, run in groupby(pieces, key=lambda piece: piece[0]):
            if kind == "tool_use":
                for _, call in run:
                    self._call(call)
            else:
                self._append(kind, "".join(text for _, text in run))
        if finish := batch[-1].finish:
            self._finish(finish)
        events, self._events = self._events, []
        return b"".join(events)

    def _append(self, kind: str, text: str) -> None:
        if self._open_kind != kind:
            self._start({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
            self._open_kind = kind
        self._pieces.append(text)
        if kind == "thinking" and self._omits_thinking:
            self._emit("ping")  # so that the client does not take a long silence for a lost connection
        else:
            self._delta(f"{kind}_delta", **{kind: text})

    def _call(self, call: ToolCall) -> None:
        self._start({"type": "tool_use", "id": new_id("toolu_"), "name": call.name, "input": {}})
        self._content[-1]["input"] = parse_arguments(call.arguments)
        self._delta("input_json_delta", partial_json=call.arguments)
        self._emit("content_block_stop", index=len(self._content) - 1)

    def _start(self, block: Json) -> None:
        self._close_text()
        self._content.append(block)
        self._emit("content_block_start", index=len(self._content) - 1, content_block=block)

    def _close_text(self) -> None:
        if self._open_kind is None:
            return
        block, text = self._content[-1], "".join(self._pieces)
        if self._open_kind == "text":
            block["text"] = text
        else:
            shown, omitted = ("", text) if self._omits_thinking else (text, "")
            block |= {"thinking": shown, "signature": sign(omitted)}
            self._delta("signature_delta", signature=block["signature"])
        self._emit("content_block_stop", index=len(self._content) - 1)
        self._open_kind, self._pieces = None, []

    def _finish(self, finish: Finish) -> None:
        self._close_text()
        reason = self._stop_reason(finish)
        ending = {"stop_reason": reason, "stop_sequence": finish.stop if reason == "stop_sequence" else None}
        usage = self._usage(finish, finish.completion_tokens)
        self.message |= ending | {"usage": usage}
        self._emit("message_delta", delta=ending, usage=usage)
        self._emit("message_stop")

    def _stop_reason(self, finish: Finish) -> str:
        if finish.reason == "length":
            cut_short = finish.completion_tokens < (self._task.request.parameters.max_new_tokens or 0)
            return "model_context_window_exceeded" if cut_short else "max_tokens"
        if any(block["type"] == "tool_use" for block in self._content):
            return "tool_use"
        return "stop_sequence" if finish.reason == "stop_sequence" else "end_turn"

    def _usage(self, counts: Event | Finish, output_tokens: int) -> Json:
        """`input_tokens` leaves out cached tokens, which only a caller that sends `cache_control` expects."""
        cached = counts.cached_tokens if self._task.asks_for_caching else 0
        return {
            "input_tokens": counts.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": output_tokens,
        }

    def _delta(self, kind: str, **fields: str) -> None:
        self._emit("content_block_delta", index=len(self._content) - 1, delta={"type": kind, **fields})

    def _emit(self, kind: str, **fields: Any) -> None:
        """Encodes the event immediately, because the blocks that it refers to are modified later."""
        if self._task.body.stream:
            self._events.append(wire.event({"type": kind, **fields}, kind))
