"""DeepSeek V3, R1 and V3.1: a section of calls, each a name and JSON between markers.

V3 and R1 put the JSON in a Markdown code fence; V3.1 does not.
"""

import regex

from deployments.protocol import ToolCall
from deployments.text.calls.arguments import call_from_json
from deployments.text.calls.base import END, JSON, NAME, CallFormat, Tools, pattern

SECTION_OPEN, SECTION_CLOSE = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
OPEN, SEPARATOR, CLOSE = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


class DeepSeekFormat(CallFormat):
    name = "deepseek"

    def __init__(self, sample: str) -> None:
        self._fenced = SEPARATOR not in sample or "```json" in sample
        head = rf"function{SEPARATOR}(?P<name>{NAME})\s*```(?:json)?|(?P<name>{NAME}){SEPARATOR}"
        self.call = pattern(
            rf"(?:{SECTION_OPEN}\s*)?{OPEN}\s*(?:{head})\s*{JSON}?\s*(?:```\s*)?(?:{CLOSE}|(?={END}))",
        )
        self.trailer = pattern(SECTION_CLOSE)
        self.lead, self.between, self.end = SECTION_OPEN, "\n" if self._fenced else "", SECTION_CLOSE

    def parse(self, match: regex.Match[str], tools: Tools) -> list[ToolCall]:
        if not (match["json"] or match[0].endswith(CLOSE)):
            raise ValueError("the call was abandoned before its arguments")
        return [call_from_json(match["name"], match["json"], tools.get(match["name"], {}))]

    def frame(self, name: str) -> tuple[str, str]:
        if self._fenced:
            return f"{OPEN}function{SEPARATOR}{name}\n```json\n", f"\n```{CLOSE}"
        return OPEN + name + SEPARATOR, CLOSE
