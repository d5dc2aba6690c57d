"""Kimi K2: a section of calls, each an id such as functions.NAME:0 and JSON between markers."""

import regex
from regex import escape

from deployments.protocol import ToolCall
from deployments.text.calls.arguments import call_from_json
from deployments.text.calls.base import ID, JSON, NAME, CallFormat, Tools, pattern

SECTION_OPEN, SECTION_CLOSE = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
OPEN, SEPARATOR, CLOSE = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"


class KimiFormat(CallFormat):
    name = "kimi"
    id_pattern = "[0-9]{1,4}"

    def __init__(self, sample: str) -> None:
        self.call = pattern(
            rf"(?:{escape(SECTION_OPEN)}\s*)?{escape(OPEN)}\s*(?P<id>{NAME})\s*"
            rf"{escape(SEPARATOR)}\s*{JSON}\s*{escape(CLOSE)}"
        )
        self.trailer = pattern(escape(SECTION_CLOSE))
        self.lead, self.between, self.end = SECTION_OPEN, "", SECTION_CLOSE

    def parse(self, match: regex.Match[str], tools: Tools) -> list[ToolCall]:
        name = regex.sub(r"^functions\.|:\d+$", "", match["id"])
        return [call_from_json(name, match["json"], tools.get(name, {}))]

    def frame(self, name: str) -> tuple[str, str]:
        return f"{OPEN}functions.{name}:{ID}{SEPARATOR}", CLOSE

    @staticmethod
    def call_id(name: str, index: int) -> str:
        """The template prints an earlier call's id and not its name, and the model imitates what it sees."""
        return f"functions.{name}:{index}"
