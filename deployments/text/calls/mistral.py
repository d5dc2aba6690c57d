"""Mistral: [TOOL_CALLS]NAME[ARGS]{...}, in some versions with [CALL_ID]ID before [ARGS].

Older versions write [TOOL_CALLS] once, and then a JSON list of calls.
"""

import regex

from deployments.protocol import ToolCall
from deployments.text.calls.arguments import call_from_json, dump_json
from deployments.text.calls.base import ID, JSON, NAME, CallFormat, Tools, pattern
from deployments.text.calls.json_form import read_calls

OPEN, CALL_ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class MistralFormat(CallFormat):
    name = "mistral"
    initials = "["
    id_pattern = "[A-Za-z0-9]{9}"
    other_markers = (CALL_ID, ARGUMENTS)

    def __init__(self, sample: str) -> None:
        self._listed = OPEN in sample and ARGUMENTS not in sample
        self._id = CALL_ID + ID if CALL_ID in sample else ""
        self.call = pattern(rf"\[TOOL_CALLS\]\s*(?:(?P<name>{NAME})(?:\[CALL_ID\]\w*)?(?:\[ARGS\]\s*)?)?{JSON}")
        self.lead, self.between, self.end = (OPEN + "[", ", ", "]") if self._listed else (OPEN, OPEN, "")

    def parse(self, match: regex.Match[str], tools: Tools) -> list[ToolCall]:
        if name := match["name"]:
            return [call_from_json(name, match["json"], tools.get(name, {}))]
        return read_calls(match["json"], tools)

    def frame(self, name: str) -> tuple[str, str]:
        if self._listed:
            return f'{{"name": {dump_json(name)}, "arguments": ', "}"
        return name + self._id + ARGUMENTS, ""

    @staticmethod
    def call_id(name: str, index: int) -> str:
        """The templates refuse any id but one of nine letters and digits."""
        return f"call{index:05}"

    def _id_in_head(self, index: int) -> str:
        return self.call_id("", index)
