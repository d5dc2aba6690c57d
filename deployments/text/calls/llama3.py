"""Llama 3: {"name": NAME, "parameters": {...}}, with no tags around it, though perhaps after <|python_tag|>."""

import regex

from deployments.protocol import ToolCall
from deployments.text.calls.arguments import dump_json
from deployments.text.calls.base import JSON, CallFormat, Tools, pattern
from deployments.text.calls.json_form import read_calls

TAG = "<|python_tag|>"
HEAD = r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"\n]{1,256}",\s*"(?:parameters|arguments)"'


class Llama3Format(CallFormat):
    name = "llama3"
    initials = "<{"
    separators = CallFormat.separators + ";"
    tool_name = r'[^"\n]{1,256}'
    other_markers = (TAG,)

    def __init__(self, sample: str) -> None:
        self.call = pattern(rf"(?:(?P<tag>{regex.escape(TAG)})\s*|(?={HEAD})){JSON}")
        self.lead, self.between = '{"name": ', '; {"name": '

    def parse(self, match: regex.Match[str], tools: Tools) -> list[ToolCall]:
        calls = read_calls(match["json"], tools)
        if not match["tag"] and calls[0].name not in tools:
            raise ValueError("with no tag, only a tool's name tells a call from an answer in JSON")
        return calls

    def frame(self, name: str) -> tuple[str, str]:
        return f'{dump_json(name)}, "parameters": ', "}"
