"""DeepSeek V3.2 and V4, MiniMax M2: a section of <invoke name="NAME">, each with <parameter name="KEY"> inside.

DeepSeek starts each tag with ｜DSML｜, and says in an attribute whether a value is a string or JSON.
"""

import regex
from regex import escape

from deployments.protocol import ToolCall
from deployments.text.calls.arguments import call_from_json, call_from_texts, read_value
from deployments.text.calls.base import Tools, pattern
from deployments.text.calls.tagged import TaggedFormat

SAMPLE = pattern(r'(?P<gap>\n*)<(?P<section>[^<>/]+)>\s*<(?P<prefix>[^<>]*)invoke name="')


class InvokeFormat(TaggedFormat):
    name = "invoke"
    tool_name = r'[^"<>\n]{1,256}'

    def __init__(self, sample: str) -> None:
        seen = SAMPLE.search(sample)
        gap, section, prefix = seen.groups() if seen else ("\n\n", "｜DSML｜function_calls", "｜DSML｜")
        self._typed = not seen or ' string="' in sample
        self._invoke, self._parameter = f"{prefix}invoke", f"{prefix}parameter"
        invoke, parameter = escape(self._invoke), escape(self._parameter)
        self.call = pattern(
            rf'(?:<{escape(section)}>\s*)?<{invoke} name="(?P<name>{self.tool_name})">\s*'
            rf"(?P<body>(?:<{parameter} .*?</{parameter}>)??)\s*</{invoke}>"
        )
        self.trailer = pattern(f"</{escape(section)}>")
        self.argument = pattern(
            rf'<{parameter} name="(?P<key>[^"]+)"(?: string="(?P<string>true|false)")?>'
            rf"(?P<value>.*?)</{parameter}>\s*(?=<{parameter} |\Z)"
        )
        self.closing_tags = (f"</{self._parameter}>",)
        self.lead, self.between, self.end = f"{gap if self._typed else ''}<{section}>", "", f"\n</{section}>"

    def parse(self, match: regex.Match[str], tools: Tools) -> list[ToolCall]:
        name, arguments = match["name"], self.read_arguments(match["body"])
        if not all(each["string"] for each in arguments):
            return [call_from_texts(name, {each["key"]: each["value"] for each in arguments}, tools.get(name, {}))]
        values = {
            each["key"]: each["value"] if each["string"] == "true" else read_value(each["value"]) for each in arguments
        }
        return [call_from_json(name, values, tools.get(name, {}))]

    def frame(self, name: str) -> tuple[str, str]:
        return f'\n<{self._invoke} name="{name}">\n', f"</{self._invoke}>"

    def tags(self, key: str, is_text: bool) -> tuple[str, str]:
        attribute = f' string="{str(is_text).lower()}"' if self._typed else ""
        return f'<{self._parameter} name="{key}"{attribute}>', f"</{self._parameter}>\n"
