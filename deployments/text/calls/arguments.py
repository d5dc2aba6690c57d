"""Gives a call's arguments the types that the tool's schema asks for."""

import ast
import json
import math
from dataclasses import dataclass
from typing import Any

from deployments.protocol import ToolCall
from deployments.text.grammar.schema import Schema, alternatives, literals_of, properties_of

ANY_TYPE = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
WORDS = {"True": True, "False": False, "None": None}


@dataclass(frozen=True)
class Number:
    """A number as the model wrote it: a float would round it, or overflow into something that is not JSON."""

    text: str


def load_json(text: str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, strict=False, parse_float=Number, parse_constant=refuse)


def dump_json(value: Any) -> str:
    if isinstance(value, Number):
        return value.text
    if isinstance(value, dict):
        return "{" + ", ".join(f"{dump_json(key)}: {dump_json(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(dump_json, value)) + "]"
    # UTF-8 cannot encode a lone surrogate, so it is written back as a JSON escape.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def call_from_json(name: Any, arguments: Any, schema: Schema) -> ToolCall:
    """A value changes only if its own type is not allowed: "3" for an integer, or 3 for a string."""
    if isinstance(arguments, str):
        arguments = load_json(arguments)
    if not (name and isinstance(name, str) and isinstance(arguments, dict | None)):
        raise ValueError("a call needs a name and an object of arguments")
    typed = dict(arguments or {})
    for key, value in typed.items():
        allowed = _allowed_types(options := _options(key, schema))
        if isinstance(value, str) and "string" not in allowed:
            typed[key] = _from_text(value, options)
        elif isinstance(value, int | Number) and "string" in allowed and not _types(value) & allowed:
            typed[key] = dump_json(value)
    return ToolCall(name, dump_json(typed))


def call_from_texts(name: str, texts: dict[str, str], schema: Schema) -> ToolCall:
    """For a format that writes strings without quotes, where only the schema distinguishes 123 from "123"."""
    return ToolCall(name, dump_json({key: _from_text(text, _options(key, schema)) for key, text in texts.items()}))


def is_quoted(option: Schema) -> bool:
    """Whether a grammar makes the model put this string in quotes, whatever the format of the call.

    llguidance enforces `pattern` and `format` only on JSON strings.
    """
    return (
        option.get("type") == "string" and literals_of(option) is None and bool({"pattern", "format"} & option.keys())
    )


def read_value(text: str) -> Any:
    """The value that the text spells, or else the text."""
    try:
        return _read(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def _options(key: str, schema: Schema) -> list[Schema]:
    return alternatives(properties_of(schema).get(key, schema.get("additionalProperties")), schema)


def _from_text(text: str, options: list[Schema]) -> Any:
    """The text stays a string unless it reads as a value of another type that is allowed."""
    if any(text in (literals_of(option) or ()) for option in options):
        return text
    value = read_value(text)
    allowed = _allowed_types(options)
    if isinstance(value, str):
        return value if any(map(is_quoted, options)) else text
    return value if _types(value) & allowed else text


def _read(text: str) -> Any:
    """Templates print past values with Python's `str`, so models write True, None and ['a'] as well as JSON."""
    if text in WORDS:
        return WORDS[text]
    try:
        return load_json(text)
    except ValueError:
        if not text.startswith(("[", "{")):
            raise
        return load_json(json.dumps(ast.literal_eval(text)))


def _allowed_types(options: list[Schema]) -> frozenset[str]:
    allowed: set[str] = set()
    for option in options:
        if (literals := literals_of(option)) is not None:
            allowed.update(*map(_types, literals))
        elif isinstance(kind := option.get("type"), str) and kind in ANY_TYPE:
            allowed.add(kind)
        else:
            return ANY_TYPE
    return frozenset(allowed) or ANY_TYPE


def _types(value: Any) -> set[str]:
    if isinstance(value, Number):
        value = float(value.text)
    if isinstance(value, bool):
        return {"boolean"}
    if isinstance(value, int) or (isinstance(value, float) and (value.is_integer() or math.isinf(value))):
        return {"integer", "number"}
    return {{float: "number", str: "string", list: "array", dict: "object"}.get(type(value), "null")}
