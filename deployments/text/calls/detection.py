"""Finds the format of a model's tool calls: has its template write some, and sees which parser reads them back."""

import json

from deployments.config import ToolFormat
from deployments.protocol import ToolCall
from deployments.text.calls import FORMATS
from deployments.text.calls.base import CallFormat
from deployments.text.calls.splitter import CallSplitter, Expect
from deployments.text.markers import Markers, Thinking, common_start
from deployments.text.probe import ARGUMENTS, TOOL, Probe
from deployments.text.thinking import ThinkingSplitter

NAME = TOOL["function"]["name"]


def choose_format(name: ToolFormat, probe: Probe, markers: Markers) -> CallFormat | None:
    for format_class in FORMATS:
        if name not in ("auto", format_class.name):
            continue
        sample = probe.calls(tuple(format_class.call_id(NAME, index) or f"call{index:05}" for index in range(2)))
        form = format_class(sample)
        if name != "auto" or _reads(form, sample, markers):
            return form
    return None


def _reads(form: CallFormat, sample: str, markers: Markers) -> bool:
    """Whether the sample is the probe's calls with no text before or between them. After them comes the turn's end."""
    start = common_start([sample, markers.turn_start])
    state = Thinking.OPEN if markers.state_after(start) is Thinking.OPEN else Thinking.POSSIBLE
    thinking = ThinkingSplitter(markers, state)
    answer = thinking.push(sample.removeprefix(start))[1] + thinking.finish()[1]
    splitter = CallSplitter(form, {NAME: TOOL["function"]["parameters"]}, Expect.ANY)
    parts = [part for part in splitter.push(answer) + splitter.finish(cut_off=False) if part]
    calls = [part for part in parts if isinstance(part, ToolCall)]
    right = all(call.name == NAME and json.loads(call.arguments) == ARGUMENTS for call in calls)
    return bool(calls) and right and parts[: len(calls)] == calls
