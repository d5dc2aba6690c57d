"""GLM: <tool_call>NAME, then <arg_key>KEY</arg_key><arg_value>VALUE</arg_value> for each argument, and </tool_call>."""

import regex

from deployments.protocol import ToolCall
from deployments.text.calls.arguments import call_from_texts
from deployments.text.calls.base import END, NAME, Tools, pattern
from deployments.text.calls.tagged import TaggedFormat


class GlmFormat(TaggedFormat):
    name = "glm"

    def __init__(self, sample: str) -> None:
        self._newline = "\n" if "</arg_key>\n" in sample else ""  # GLM 4.5 and 4.6 write a line for each tag
        self.call = pattern(
            rf"<tool_call>\n?(?P<name>{NAME})\s*"
            rf"(?:</tool_call>|(?P<body><arg_key>.*?</arg_value>)\s*(?:</tool_call>|(?=<tool_call>|{END})))"
        )
        self.argument = pattern(
            r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>\s*(?=<arg_key>|\Z)"
        )
        self.closing_tags = ("</arg_value>",)
        self.lead, self.between = "<tool_call>", self._newline + "<tool_call>"

    def parse(self, match: regex.Match[str], tools: Tools) -> list[ToolCall]:
        name = match["name"]
        if not match["body"] and name not in tools:
            raise ValueError("with no arguments, only a tool's name tells a call from any word between the tags")
        texts = {argument["key"].strip(): argument["value"] for argument in self.read_arguments(match["body"] or "")}
        return [call_from_texts(name, texts, tools.get(name, {}))]

    def frame(self, name: str) -> tuple[str, str]:
        return name + self._newline, "</tool_call>"

    def tags(self, key: str, is_text: bool) -> tuple[str, str]:
        return f"<arg_key>{key}</arg_key>{self._newline}<arg_value>", f"</arg_value>{self._newline}"
