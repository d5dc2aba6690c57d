"""A row of the input file, and the errors of one row and of the whole run."""

from dataclasses import dataclass
from typing import Any

from deployments.protocol.errors import ModelyardError

Json = dict[str, Any]

# The codes of the errors that a row has before it is sent.
MALFORMED = "malformed_row"  # it is not JSON, or not CSV
WRONG_FORMAT = "wrong_format"  # it is a prompt where a request was expected, or the reverse
INVALID = "invalid_row"
DUPLICATE = "duplicate_custom_id"


class BatchError(ModelyardError):
    """The run cannot start or go on."""


class RowError(Exception):
    """One row cannot be sent, or got no usable reply."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message


@dataclass(frozen=True)
class Request:
    path: str
    body: Json


@dataclass(frozen=True)
class Prompt:
    model: str
    inputs: Any  # a text, a list of messages, or a classifier's pair of texts
    parameters: Json
    system: str | None


@dataclass(frozen=True)
class Row:
    number: int  # from 1: the line of a JSONL file, or the row that a spreadsheet shows
    task: Request | Prompt | RowError
    custom_id: Any = None
    fields: Json | None = None  # copied into the result, so that it can be read without the input file
