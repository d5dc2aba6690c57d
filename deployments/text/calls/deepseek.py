"""DeepSeek: a section of calls, each a name and JSON between markers.

V3 and R1 put the JSON in a Markdown code fence; V3.1 does not.
"""

import regex

from deployments.protocol import ToolCall
from deployments.text.calls.arguments import call_from_json, load_json
from deployments.text.calls.base import CallFormat, Tools, up_to
from deployments.text.grammar.lark import Lark, either, literal

SECTION_OPEN, SECTION_CLOSE = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
OPEN, SEPARATOR, CLOSE = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
FENCED = regex.compile(rf"\s*function{SEPARATOR}([^\n`]+)\s*```(?:json)?(.*)```\s*", regex.DOTALL)
BARE = regex.compile(rf"(.+?){SEPARATOR}(.*)", regex.DOTALL)


class DeepSeekFormat(CallFormat):
    name = "deepseek"
    markers = (SECTION_OPEN, SECTION_CLOSE, OPEN, SEPARATOR, CLOSE)
    opener = regex.compile(f"{SECTION_OPEN}|{SECTION_CLOSE}|{OPEN}")
    block = regex.compile(f"{SECTION_OPEN}|{SECTION_CLOSE}|{OPEN}{up_to(CLOSE)}", regex.DOTALL)
    endings = (CLOSE,)
    lead = SECTION_OPEN

    @staticmethod
    def is_in(template: str) -> bool:
        return "<｜tool▁call" in template

    def parse(self, block: str, tools: Tools) -> list[ToolCall]:
        if block in (SECTION_OPEN, SECTION_CLOSE):
            return []
        body = block.removeprefix(OPEN).removesuffix(CLOSE)
        if not (match := FENCED.fullmatch(body) or BARE.fullmatch(body)):
            raise ValueError("a call needs a name and arguments")
        name = match[1].strip()
        return [call_from_json(name, load_json(match[2].strip() or "{}"), tools.get(name, {}))]

    def grammar(self, lark: Lark, tools: Tools, parallel: bool) -> str:
        fenced = "```json" in self.template or not self.is_in(self.template)
        options = []
        for name, schema in tools.items():
            head, tail = (f"function{SEPARATOR}{name}\n```json\n", "\n```") if fenced else (name + SEPARATOR, "")
            options.append(f"{literal(OPEN + head)} {lark.json(schema)} {literal(tail + CLOSE)}")
        call = lark.rule(either(options))
        between = literal("\n") if fenced else ""
        return f"{call} {f'({between} {call})*' if parallel else ''} {literal(SECTION_CLOSE)}"
