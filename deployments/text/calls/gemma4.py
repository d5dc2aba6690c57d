"""Gemma 4: <|tool_call>call:NAME{KEY:VALUE,...}<tool_call|>.

The arguments are JSON with bare, sorted keys, and with each string between two <|"|> and not escaped.
"""

from typing import Any

import regex
from regex import escape

from deployments.protocol import ToolCall
from deployments.text.calls.arguments import call_from_json, dump_json, is_quoted
from deployments.text.calls.base import JSON_STRING, NAME, CallFormat, Tools, pattern
from deployments.text.calls.tagged import UNSUPPORTED, kind_of, named_properties, text_terminal
from deployments.text.grammar.lark import Lark, either, literal
from deployments.text.grammar.schema import Schema, alternatives, literals_of

OPEN, CLOSE, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
STRING = rf"(?>{escape(QUOTE)}(?P<string>.*?){escape(QUOTE)})"
BARE_KEY = r'[^\s{}\[\],:"<](?:[^{}\[\],:"<]*[^\s{}\[\],:"<])?'
WORD = pattern(rf"{STRING}|{JSON_STRING}|(?<=[{{,]\s*)(?P<string>{BARE_KEY})(?=\s*:)|(?P<none>None)")
LIST_KEYWORDS = ("prefixItems", "uniqueItems", "contains", "not", "if")  # a list with one of these is left to JSON
DEEPEST = 6  # references may form a cycle, so a grammar leaves anything deeper to plain JSON


class Gemma4Format(CallFormat):
    name = "gemma4"
    other_markers = (QUOTE,)

    def __init__(self, sample: str) -> None:
        self.call = pattern(
            rf'{escape(OPEN)}call:(?P<name>{NAME})(?P<body>\{{(?:{STRING}|{JSON_STRING}|[^<"]++)*+){escape(CLOSE)}'
        )
        self.lead = self.between = OPEN

    def parse(self, match: regex.Match[str], tools: Tools) -> list[ToolCall]:
        return [call_from_json(match["name"], WORD.sub(_as_json, match["body"]), tools.get(match["name"], {}))]

    def frame(self, name: str) -> tuple[str, str]:
        return f"call:{name}", CLOSE

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return _write(arguments)

    def arguments_grammar(self, lark: Lark, schema: Schema) -> str:
        return _Grammar(lark, schema).value(schema, 0)


def _as_json(word: regex.Match[str]) -> str:
    if word["string"] is not None:
        return dump_json(word["string"])
    return "null" if word["none"] else word[0]


def _write(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_write_key(key)}:{_write(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) and QUOTE not in value else dump_json(value)


def _write_key(key: str) -> str:
    return key if regex.fullmatch(BARE_KEY, key) else _write(key)


class _Grammar:
    """Spells strings, lists and objects in Gemma's way. The rest is left to llguidance's JSON, which parses too."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark = lark
        self._root = root

    def value(self, schema: Any, depth: int) -> str:
        return self._lark.rule(either([self._option(option, depth) for option in alternatives(schema, self._root)]))

    def _option(self, option: Schema, depth: int) -> str:
        kind = kind_of(option)
        if (literals := literals_of(option)) is not None:
            return either([literal(_write(value)) for value in literals])
        if kind == "string" and not is_quoted(option):
            return self._lark.terminal(f"{literal(QUOTE)} {text_terminal(option, QUOTE)} {literal(QUOTE)}")
        if depth < DEEPEST and kind == "object" and option.get("properties") and option.keys().isdisjoint(UNSUPPORTED):
            return self._object(option, depth)
        plain_list = isinstance(option.get("items"), dict) and option.keys().isdisjoint(LIST_KEYWORDS)
        if depth < DEEPEST and kind == "array" and plain_list and option.get("maxItems") != 0:
            return self._list(option, depth)
        return self._lark.json(option, self._root)

    def _object(self, schema: Schema, depth: int) -> str:
        # Built from the last key back. `first` is what may follow the brace, and `rest` what may follow a member.
        first = rest = literal("")
        for key, (value, required) in sorted(named_properties(schema).items(), key=_lowered, reverse=True):
            member = f"{literal(_write_key(key) + ':')} {self.value(value, depth + 1)}"
            first = self._lark.rule(f"{member} {rest}" + ("" if required else f" | {first}"))
            rest = self._lark.rule(f'("," {member}){"" if required else "?"} {rest}')
        return f'"{{" {first} "}}"'

    def _list(self, schema: Schema, depth: int) -> str:
        item = self.value(schema["items"], depth + 1)
        fewest, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        more = "" if most == 1 else f'("," {item}){{{max(fewest - 1, 0)},{"" if most is None else int(most) - 1}}}'
        return f'"[" ({item} {more}){"" if fewest else "?"} "]"'


def _lowered(item: tuple[str, Any]) -> str:
    return item[0].lower()
