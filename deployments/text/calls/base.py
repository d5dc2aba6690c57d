"""The base class for formats of tool calls, and the regular expressions that they share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import regex

from deployments.config import ToolFormat
from deployments.protocol import ToolCall
from deployments.text.calls.arguments import dump_json
from deployments.text.grammar.lark import Lark, either, literal
from deployments.text.grammar.schema import Schema

Tools = Mapping[str, Schema]  # the schema of each tool's parameters, by the tool's name

END = "\udfff"  # the scanner appends it where the model ended its reply; decoded text never holds a surrogate
ID = "\udffe"  # in a call's head, the place of the call's id

NAME = r'[^\s<>"`{}\[\]]{1,256}+'
JSON_STRING = r'"(?:[^"\\]++|\\.)*+"'
# Brackets that balance around JSON's words. Commas and colons may be misplaced, which is left to the parser to find.
JSON = rf"(?P<json>[{{\[](?:{JSON_STRING}|[\s,:]++|-?\d[\d.eE+-]*+|true|false|null|(?&json))*+[}}\]])"


def pattern(source: str) -> regex.Pattern[str]:
    return regex.compile(source, regex.DOTALL)


class CallFormat(ABC):
    """Calls are written as: `lead`, a call, any further calls each after `between`, and `end`.

    The constructor gets `sample`, calls as the model's template writes them, and reads from it which variant of the
    format the model uses. The sample is empty if the template writes no calls.
    """

    name: ClassVar[ToolFormat]
    initials: ClassVar[str] = "<"  # the characters that a match of `call` or `trailer` can start with
    separators: ClassVar[str] = " \t\r\n"  # characters between calls that do not count as text
    tool_name: ClassVar[str] = NAME  # a pattern for the names that this format can carry
    id_pattern: ClassVar[str] = ""
    other_markers: ClassVar[tuple[str, ...]] = ()  # those that a model may write, although `write` does not

    # Matches one call. Text is held back for as long as it is a partial match, so this must fail early on prose.
    call: regex.Pattern[str]
    trailer: regex.Pattern[str] | None = None  # a closing marker that is dropped if it follows a call
    lead: str
    between: str
    end = ""
    parallel = True

    @abstractmethod
    def __init__(self, sample: str) -> None: ...

    @abstractmethod
    def parse(self, match: regex.Match[str], tools: Tools) -> list[ToolCall]:
        """Reads a match of `call`. Raises ValueError if it is malformed."""

    @abstractmethod
    def frame(self, name: str) -> tuple[str, str]:
        """The head and the tail of a call: the text before and after its arguments."""

    @property
    def trigger(self) -> str:
        """The end of `lead` that commits a model to a call, where a call is optional."""
        return self.lead.lstrip()

    @staticmethod
    def call_id(name: str, index: int) -> str | None:
        """The id that the model expects for a conversation's `index`th call. None if any id will do."""
        return None

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return dump_json(arguments)

    def arguments_grammar(self, lark: Lark, schema: Schema) -> str:
        return lark.json(schema)

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        texts = []
        for index, (name, arguments) in enumerate(calls):
            head, tail = self.frame(name)
            texts.append(head.replace(ID, self._id_in_head(index)) + self.write_arguments(arguments) + tail)
        return self.lead + self.between.join(texts) + self.end

    def grammar(self, lark: Lark, tools: Tools, parallel: bool) -> str:
        """An expression for what follows `lead`: one call, or with `parallel` one or more."""
        options = []
        for name, schema in tools.items():
            head, tail = self.frame(name)
            head = f" /{self.id_pattern}/ ".join(map(literal, head.split(ID)))
            options.append(f"{head} {self.arguments_grammar(lark, schema)} {literal(tail)}")
        call = lark.rule(either(options))
        more = f"({literal(self.between)} {call})*" if parallel and self.parallel else ""
        return f"{call} {more} {literal(self.end)}"

    def _id_in_head(self, index: int) -> str:
        return str(index)
