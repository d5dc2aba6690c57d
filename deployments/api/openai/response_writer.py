"""Builds a response of the Responses API, and emits a stream event for each change to it."""

from typing import Any

from deployments.api import wire
from deployments.api.choices import Choice
from deployments.api.ids import new_id
from deployments.api.openai.common import token_logprobs
from deployments.api.tools import Toolbox, custom_input, parse_arguments
from deployments.api.wire import Json
from deployments.protocol import Finish, ToolCall


class ResponseWriter:
    """A non-streaming reply is `response` after the last write, so it always equals the result of streaming."""

    def __init__(self, head: Json, toolbox: Toolbox, logprobs: bool) -> None:
        self.output: list[Json] = []
        self.response = head | {"status": "in_progress", "output": self.output}
        self.response |= dict.fromkeys(("error", "incomplete_details", "usage"))
        self.toolbox = toolbox
        self.logprobs = logprobs
        self.part: Json | None = None  # the text that is being written, in the last item
        self.scored: list[Json] = []  # log-probabilities of the tokens whose text is still held back
        self.events: list[bytes] = []
        self.sequence = 0
        self._emit("created", response=self.response)
        self._emit("in_progress", response=self.response)

    def write(self, choice: Choice) -> bytes:
        text = reasoning = ""
        released: list[Json] = []  # log-probabilities of the tokens behind `text`
        for event in choice.events:
            reasoning += event.reasoning
            text += event.text
            if event.reasoning:
                self.scored = []
            elif self.logprobs and event.token:
                self.scored += token_logprobs([event.token])
            if event.text:
                released += self.scored
                self.scored = []
            if event.calls or event is choice.events[-1]:
                if reasoning:
                    self._append("reasoning_text", reasoning)
                if text:
                    self._append("output_text", text, logprobs=released)
                text, reasoning, released = "", "", []
            for call in event.calls:
                self._call(call)
        if choice.finish:
            self._finish(choice.finish)
        events, self.events = self.events, []
        return b"".join(events)

    def _append(self, kind: str, delta: str, **extra: list[Json]) -> None:
        part = self.part if self.part and self.part["type"] == kind else self._open_text(kind)
        part["text"] += delta
        if kind == "output_text":
            part["logprobs"] += extra["logprobs"]
        self._emit(f"{kind}.delta", **self._place(), content_index=0, delta=delta, **extra)

    def _open_text(self, kind: str) -> Json:
        part: Json = {"type": kind, "text": ""}
        if kind == "output_text":
            self._open({"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []})
            part |= {"annotations": [], "logprobs": []}
        else:
            self._open({"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []})
        self.output[-1]["content"].append(part)
        self.part = part
        self._emit("content_part.added", **self._place(), content_index=0, part=part)
        return part

    def _close_text(self, status: str) -> None:
        if part := self.part:
            self.part = None
            whole = {key: part[key] for key in ("text", "logprobs") if key in part}
            self._emit(f"{part['type']}.done", **self._place(), content_index=0, **whole)
            self._emit("content_part.done", **self._place(), content_index=0, part=part)
            self._close(status)

    def _call(self, call: ToolCall) -> None:
        self.scored = []
        tool = self.toolbox.called(call.name)
        item = {"call_id": new_id("call_"), "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.kind == "tool_search":
            search = {"call_id": item["call_id"], "execution": "client", "arguments": parse_arguments(call.arguments)}
            self._open({"id": new_id("tsc_"), "type": "tool_search_call"} | search)
        elif tool.kind == "custom":
            self._open({"id": new_id("ctc_"), "type": "custom_tool_call"} | item | {"input": ""})
            text = self.output[-1]["input"] = custom_input(call.arguments)
            self._emit("custom_tool_call_input.delta", **self._place(), delta=text)
            self._emit("custom_tool_call_input.done", **self._place(), input=text)
        else:
            self._open({"id": new_id("fc_"), "type": "function_call"} | item | {"arguments": ""})
            self.output[-1]["arguments"] = call.arguments
            self._emit("function_call_arguments.delta", **self._place(), delta=call.arguments)
            self._emit("function_call_arguments.done", **self._place(), name=tool.name, arguments=call.arguments)
        self._close("completed")

    def _open(self, item: Json) -> None:
        self._close_text("completed")
        self.output.append(item | {"status": "in_progress"})
        self._emit("output_item.added", output_index=len(self.output) - 1, item=self.output[-1])

    def _close(self, status: str) -> None:
        self.output[-1]["status"] = status
        self._emit("output_item.done", output_index=len(self.output) - 1, item=self.output[-1])

    def _finish(self, finish: Finish) -> None:
        status = "incomplete" if finish.reason == "length" else "completed"
        if not self.output:
            self._open_text("output_text")
        self._close_text(status)
        self.response["status"] = status
        self.response["incomplete_details"] = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self.response["usage"] = {
            "input_tokens": finish.prompt_tokens,
            "input_tokens_details": {"cached_tokens": finish.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": finish.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},  # required, but we do not count these separately
            "total_tokens": finish.prompt_tokens + finish.completion_tokens,
        }
        self._emit(status, response=self.response)

    def _place(self) -> Json:
        return {"item_id": self.output[-1]["id"], "output_index": len(self.output) - 1}

    def _emit(self, name: str, /, **fields: Any) -> None:
        """Encodes the event immediately, because the items that it refers to are modified later."""
        kind = f"response.{name}"
        self.events.append(wire.event({"type": kind, "sequence_number": self.sequence, **fields}, kind))
        self.sequence += 1
