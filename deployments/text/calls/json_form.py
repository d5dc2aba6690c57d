"""Granite, Qwen2 and Qwen3: <tool_call>{"name": NAME, "arguments": {...}}</tool_call>."""

import regex

from deployments.protocol import ToolCall
from deployments.text.calls.arguments import call_from_json, dump_json, load_json
from deployments.text.calls.base import CallFormat, Tools, up_to
from deployments.text.grammar.lark import Lark, either, literal

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class JsonFormat(CallFormat):
    name = "json"
    markers = (OPEN, CLOSE)
    opener = regex.compile(OPEN)
    # If the model omits the closing tag, the next opening tag ends the call.
    block = regex.compile(OPEN + up_to(f"(?:{CLOSE}|(?={OPEN}))"), regex.DOTALL)
    endings = (CLOSE, OPEN)
    lead = OPEN

    @staticmethod
    def is_in(template: str) -> bool:
        return OPEN in template and "<arg_key>" not in template  # GLM uses the same tags for another format

    def parse(self, block: str, tools: Tools) -> list[ToolCall]:
        body = load_json(block.removeprefix(OPEN).removesuffix(CLOSE))
        return [read_call(each, tools) for each in (body if body and isinstance(body, list) else [body])]

    def grammar(self, lark: Lark, tools: Tools, parallel: bool) -> str:
        newline = literal("\n")
        call = lark.rule(f"{newline} {call_grammar(lark, tools, 'arguments')} {newline} {literal(CLOSE)}")
        return f"{call} ({newline} {literal(OPEN)} {call})*" if parallel else call


def read_call(call: object, tools: Tools) -> ToolCall:
    if not isinstance(call, dict):
        raise ValueError("a call is an object")
    keys = [key for key in ("arguments", "parameters") if key in call]
    if not keys and call.keys() - {"name", "type", "id"}:
        raise ValueError("the arguments are not under a key that we know")
    return call_from_json(call.get("name"), call[keys[0]] if keys else None, tools.get(str(call.get("name")), {}))


def call_grammar(lark: Lark, tools: Tools, key: str, written: str = "") -> str:
    """A grammar for an object with a tool's name and, under `key`, its arguments, without the prefix `written`."""
    heads = {name: f'{{"name": {dump_json(name)}, "{key}": '.removeprefix(written) for name in tools}
    return either([f"{literal(heads[name])} {lark.json(schema)} {literal('}')}" for name, schema in tools.items()])
