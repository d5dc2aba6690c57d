"""The base class for formats that put each argument between tags, and write strings without quotes."""

from abc import abstractmethod
from typing import Any, ClassVar

import regex

from deployments.protocol.errors import InvalidRequest
from deployments.text.calls.arguments import dump_json, is_quoted
from deployments.text.calls.base import CallFormat
from deployments.text.grammar.lark import Lark, either, literal, without
from deployments.text.grammar.schema import Schema, alternatives, literals_of

WORDS = {"boolean": ("True", "False", "true", "false"), "null": ("None", "null")}
UNSUPPORTED = ("not", "if", "dependentRequired", "dependentSchemas", "minProperties", "maxProperties", "propertyNames")


class TaggedFormat(CallFormat):
    python_words: ClassVar[bool] = False  # whether the template writes True and None

    argument: regex.Pattern[str]  # one argument, with the groups `key` and `value`
    closing_tags: tuple[str, ...]  # those that a grammar keeps out of a string

    @abstractmethod
    def tags(self, key: str, is_text: bool) -> tuple[str, str]:
        """The text before and after a value. `is_text` says that the value is a string without quotes."""

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return "".join(self._write(key, value) for key, value in arguments.items())

    def arguments_grammar(self, lark: Lark, schema: Schema) -> str:
        return either([self._object(lark, option, schema) or literal("") for option in alternatives(schema, schema)])

    def read_arguments(self, body: str) -> list[regex.Match[str]]:
        arguments, position = [], 0
        while position < len(body):
            if not (argument := self.argument.match(body, position)):
                raise ValueError("only arguments may stand in a call")
            arguments.append(argument)
            position = argument.end()
        return arguments

    def _write(self, key: str, value: Any) -> str:
        before, after = self.tags(key, isinstance(value, str))
        plain = isinstance(value, str) or (self.python_words and not isinstance(value, list | dict))
        return before + (str(value) if plain else dump_json(value)) + after

    def _object(self, lark: Lark, schema: Schema, root: Schema) -> str:
        expressions = []
        for key, (value, required) in named_properties(schema).items():
            ways = [way for option in alternatives(value, root) for way in self._ways(lark, key, option, root)]
            if ways or required:
                expressions.append(either(ways) + ("" if required else "?"))
        return " ".join(expressions)

    def _ways(self, lark: Lark, key: str, option: Schema, root: Schema) -> list[str]:
        """The ways to write an argument that fits `option`."""
        if (literals := literals_of(option)) is not None:
            return [literal(self._write(key, value)) for value in literals]
        kind = kind_of(option)
        is_text = kind == "string" and not is_quoted(option)
        before, after = map(literal, self.tags(key, is_text))
        if is_text:
            return [f"{before} {lark.terminal(f'{text_terminal(option, *self.closing_tags)} {after}')}"]
        if kind in WORDS:
            return [f"{before} {either([literal(word) for word in WORDS[kind]])} {after}"]
        return [f"{before} {lark.json(option, root)} {after}"]


def kind_of(option: Schema) -> Any:
    """The option's type. One that says nothing of its value is taken for a string."""
    return option.get("type", "string" if option.keys() <= {"title", "description", "default"} else None)


def text_terminal(option: Schema, *forbidden: str) -> str:
    length = f"/(?s:.{{{int(option.get('minLength', 0))},{option.get('maxLength', '')}}})/"
    return f"({length} & {without(*forbidden)})"


def named_properties(schema: Schema) -> dict[str, tuple[Any, bool]]:
    """The schema of each property that an object's schema lists or requires, and whether it is required."""
    if unsupported := [keyword for keyword in UNSUPPORTED if keyword in schema]:
        raise InvalidRequest(f"'{unsupported[0]}' is unsupported in the parameters of this model's tools", "tools")
    required = schema.get("required", [])
    listed = schema.get("properties", {})
    unlisted = {name: schema.get("additionalProperties", {}) for name in required if name not in listed}
    return {name: (value, name in required) for name, value in (listed | unlisted).items()}
