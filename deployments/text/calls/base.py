"""The base class for formats of tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import regex

from deployments.config import ToolFormat
from deployments.protocol import ToolCall
from deployments.text.grammar.lark import Lark
from deployments.text.grammar.schema import Schema

Tools = Mapping[str, Schema]  # the schema of each tool's parameters, by the tool's name

JSON_STRING = r'"(?:[^"\\]++|\\.)*+"'


def up_to(marker: str) -> str:
    """A pattern for JSON up to and including `marker`, which does not count inside a string."""
    return rf'(?:{JSON_STRING}|(?!{marker})[^"])*+{marker}'


class CallFormat(ABC):
    name: ClassVar[ToolFormat]
    markers: ClassVar[tuple[str, ...]]  # a tokenizer may have these as special tokens
    opener: ClassVar[regex.Pattern[str]]  # the start of a block
    block: ClassVar[regex.Pattern[str]]  # a whole block, well formed or not
    endings: ClassVar[tuple[str, ...]]  # a block can be complete only once one of these arrives
    separators: ClassVar[str] = " \t\r\n"  # characters between calls that do not count as text

    lead: str  # the text that the grammar starts its calls with

    def __init__(self, template: str) -> None:
        self.template = template

    @staticmethod
    @abstractmethod
    def is_in(template: str) -> bool:
        """Whether a model with this chat template writes this form."""

    @abstractmethod
    def parse(self, block: str, tools: Tools) -> list[ToolCall]:
        """Raises ValueError if the block is malformed. A reply's last block may lack its closing marker."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Tools, parallel: bool) -> str:
        """An expression for what follows `lead`: one call, or with `parallel` one or more."""
