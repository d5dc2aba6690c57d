"""Qwen3.5: <tool_call>, <function=NAME>, then <parameter=KEY> and its value for each argument, a line each."""

import regex

from deployments.protocol import ToolCall
from deployments.text.calls.arguments import call_from_texts
from deployments.text.calls.base import END, Tools, pattern
from deployments.text.calls.tagged import TaggedFormat

SAMPLE = pattern(r"<(?P<tag>[\w:]+)>\s*<function=[^>]+>\s*<parameter=[^>]+>(?P<padding>\n?).*</(?P=tag)>")


class XmlFormat(TaggedFormat):
    name = "xml"
    tool_name = r"[^<>\n]{1,256}"
    python_words = True

    def __init__(self, sample: str) -> None:
        seen = SAMPLE.search(sample)
        self._tag = tag = seen["tag"] if seen else "tool_call"
        self._padding = seen["padding"] if seen else "\n"
        # A value may contain any one closing tag, so it takes two tags in a row to end a call. Models omit some.
        closing = rf"</function>\s*(?:</{tag}>|(?=<{tag}>|<function=|{END}))"
        self.call = pattern(
            rf"(?P<opening><{tag}>\s*)?<function=(?P<name>{self.tool_name})>\s*"
            rf"(?:{closing}|</{tag}>|(?P<body><parameter=.*?)(?:{closing}|</parameter>\s*</{tag}>))"
        )
        self.argument = pattern(r"<parameter=(?P<key>[^<>\n]+)>(?P<value>.*?)(?:</parameter>\s*(?=<parameter=|\Z)|\Z)")
        self.closing_tags = ("</parameter>", "</function>")
        self.lead, self.between = f"<{tag}>", f"\n<{tag}>"

    def parse(self, match: regex.Match[str], tools: Tools) -> list[ToolCall]:
        name, padding = match["name"].strip(), self._padding
        if not match["opening"] and name not in tools:
            raise ValueError("with no opening tag, only a tool's name tells a call from an answer in XML")
        texts = {
            argument["key"].strip(): argument["value"].removeprefix(padding).removesuffix(padding)
            for argument in self.read_arguments(match["body"] or "")
        }
        return [call_from_texts(name, texts, tools.get(name, {}))]

    def frame(self, name: str) -> tuple[str, str]:
        return f"\n<function={name}>\n", f"</function>\n</{self._tag}>"

    def tags(self, key: str, is_text: bool) -> tuple[str, str]:
        return f"<parameter={key}>{self._padding}", f"{self._padding}</parameter>\n"
