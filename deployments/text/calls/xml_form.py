"""Qwen3.5: <tool_call>, <function=NAME>, then <parameter=KEY> and its value for each argument, a line each."""

from typing import Any

import regex

from deployments.protocol import ToolCall
from deployments.protocol.errors import InvalidRequest
from deployments.text.calls.arguments import call_from_texts, dump_json, is_quoted
from deployments.text.calls.base import CallFormat, Tools
from deployments.text.calls.json_form import CLOSE, OPEN
from deployments.text.grammar.lark import Lark, either, literal, without
from deployments.text.grammar.schema import Schema, alternatives, literals_of

FUNCTION = regex.compile(r"\s*<function=([^<>\n]+)>\s*(.*?)(?:</function>\s*)?", regex.DOTALL)
# A </parameter> ends the value only if another parameter or the end of the function follows it.
PARAMETER = regex.compile(r"<parameter=([^<>\n]+)>(.*?)(?:</parameter>\s*(?=<parameter=|\Z)|\Z)", regex.DOTALL)
CLOSED = rf"</(?:function|parameter)>\s*{CLOSE}"
UNCLOSED = rf"</function>\s*(?={OPEN})"
VALUE_END = "\n</parameter>\n"
WORDS = {"boolean": ("True", "False", "true", "false"), "null": ("None", "null")}
UNSUPPORTED = ("not", "if", "dependentRequired", "dependentSchemas", "minProperties", "maxProperties", "propertyNames")


class XmlFormat(CallFormat):
    name = "xml"
    markers = (OPEN, CLOSE)
    opener = regex.compile(OPEN)
    # After the first <parameter=, </tool_call> ends the block only if it follows another closing tag, since a value may
    # contain it. If the model omits </tool_call>, the next <tool_call> ends the call.
    block = regex.compile(
        rf"(?:(?!<parameter=).)*?(?:{CLOSE}|{UNCLOSED}|<parameter=.*?(?:{CLOSED}|{UNCLOSED}))",
        regex.DOTALL,
    )
    endings = (CLOSE, OPEN)
    lead = OPEN

    @staticmethod
    def is_in(template: str) -> bool:
        return "<function=" in template and "<parameter=" in template

    def parse(self, block: str, tools: Tools) -> list[ToolCall]:
        function = FUNCTION.fullmatch(block.removeprefix(OPEN).removesuffix(CLOSE))
        if not function or not block.rstrip().endswith((CLOSE, "</function>")):
            raise ValueError("a call needs a whole function tag")
        name, body = function[1].strip(), function[2]
        texts = {}
        while body:
            if not (parameter := PARAMETER.match(body)):
                raise ValueError("only parameters may stand in a function tag")
            texts[parameter[1].strip()] = parameter[2].removeprefix("\n").removesuffix("\n")
            body = body[parameter.end() :]
        return [call_from_texts(name, texts, tools.get(name, {}))]

    def grammar(self, lark: Lark, tools: Tools, parallel: bool) -> str:
        functions = [
            literal(f"\n<function={name}>\n") + " " + _parameters(lark, option, schema)
            for name, schema in tools.items()
            for option in alternatives(schema, schema)
        ]
        call = lark.rule(either(functions) + " " + literal(f"</function>\n{CLOSE}"))
        next_call = literal("\n" + OPEN)
        return f"{call} ({next_call} {call})*" if parallel else call


def _parameters(lark: Lark, schema: Schema, root: Schema) -> str:
    if unsupported := [keyword for keyword in UNSUPPORTED if keyword in schema]:
        raise InvalidRequest(f"'{unsupported[0]}' is unsupported in the parameters of this model's tools", "tools")
    required = schema.get("required", [])
    listed = schema.get("properties", {})
    unlisted = {name: schema.get("additionalProperties", {}) for name in required if name not in listed}
    parameters = []
    for name, value in (listed | unlisted).items():
        values = [each for option in alternatives(value, root) for each in _values(lark, option, root)]
        head = literal(f"<parameter={name}>\n")
        parameters.append(f"({head} {either(values)}){'' if name in required else '?'}")
    return " ".join(parameters)


def _values(lark: Lark, option: Schema, root: Schema) -> list[str]:
    """The ways to write a value that fits `option`, each with its closing tag."""
    kind = option.get("type", "string" if option.keys() <= {"title", "description", "default"} else None)
    if (literals := literals_of(option)) is not None:
        return [literal(_write(value) + VALUE_END) for value in literals]
    if kind in WORDS:
        return [literal(word + VALUE_END) for word in WORDS[kind]]
    if kind == "string" and not is_quoted(option):
        length = f"/(?s:.{{{int(option.get('minLength', 0))},{option.get('maxLength', '')}}})/"
        return [lark.terminal(f"({length} & {without('</parameter>', '</function>')}) {literal(VALUE_END)}")]
    return [f"{lark.json(option, root)} {literal(VALUE_END)}"]


def _write(value: Any) -> str:
    return dump_json(value) if isinstance(value, list | dict) else str(value)
