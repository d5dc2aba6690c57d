"""Llama 3: {"name": NAME, "parameters": {...}}, with no tags around it, though perhaps after <|python_tag|>."""

import regex

from deployments.protocol import ToolCall
from deployments.text.calls.arguments import load_json
from deployments.text.calls.base import JSON_STRING, CallFormat, Tools
from deployments.text.calls.json_form import call_grammar, read_call
from deployments.text.grammar.lark import Lark, literal

TAG = "<|python_tag|>"
HEAD = r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"\n]{1,128}",\s*"(?:parameters|arguments)"'


class Llama3Format(CallFormat):
    name = "llama3"
    markers = (TAG,)
    opener = regex.compile(rf"{regex.escape(TAG)}|{HEAD}")
    block = regex.compile(rf'(?:{regex.escape(TAG)}\s*)?(\{{(?:{JSON_STRING}|[^"{{}}]++|(?1))*+\}})', regex.DOTALL)
    endings = ("}",)
    separators = CallFormat.separators + ";"
    lead = '{"name": '

    @staticmethod
    def is_in(template: str) -> bool:
        return any(sign in template for sign in ("<|start_header_id|>", "ipython", TAG))

    def parse(self, block: str, tools: Tools) -> list[ToolCall]:
        call = read_call(load_json(block.removeprefix(TAG)), tools)
        if call.name not in tools and not block.startswith(TAG):
            raise ValueError("with no tag, only a tool's name tells a call from an answer in JSON")
        return [call]

    def grammar(self, lark: Lark, tools: Tools, parallel: bool) -> str:
        call = lark.rule(call_grammar(lark, tools, "parameters", written=self.lead))
        return f"{call} ({literal('; ' + self.lead)} {call})*" if parallel else call
