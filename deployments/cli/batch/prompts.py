"""Finds the prompt in each row of a JSONL or CSV file of prompts."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from deployments.cli.batch.jsonl import Records
from deployments.cli.batch.rows import INVALID, WRONG_FORMAT, Json, Prompt, Row, RowError

logger = logging.getLogger(__name__)

PROMPT_NAMES = ("prompt", "text", "input", "inputs", "messages")
ID_NAMES = ("custom_id", "id")
# The command fills in these fields of a request itself.
RESERVED_PARAMETERS = ("model", "prompt", "input", "inputs", "messages", "stream", "stream_options")


@dataclass(frozen=True)
class PromptOptions:
    model: str
    column: str | None
    parameters: Json
    system: str | None

    def with_column(self, column: str) -> "PromptOptions":
        return replace(self, column=column)


def matching(names: Iterable[str], wanted: Iterable[str]) -> list[str]:
    """The names that are among those wanted, whatever their case and padding."""
    folded = {name.strip().casefold() for name in wanted}
    return [name for name in names if name.strip().casefold() in folded]


def prompt_columns(names: list[str], column: str | None) -> list[str]:
    """The names that may be the prompt's. `column` is the value of `--column`."""
    if column is None:
        return matching(names, PROMPT_NAMES)
    return [name for name in names if name == column] or matching(names, [column])


def no_single_column(names: list[str], column: str | None) -> str:
    found = prompt_columns(names, column)
    listed = ", ".join(repr(name[:60]) for name in (found or names)[:30])
    if found:
        return f"The prompt could be any of {listed}. Choose one with --column, or rename the others."
    if column is not None:
        return f"There is no column {column!r}, only {listed}."
    return f"None of {listed} is a usual name for the prompt. Choose one with --column."


def prompt_rows(records: Records, options: PromptOptions) -> Iterator[Row]:
    first_column = None
    for number, record in records:
        if isinstance(record, RowError):
            yield Row(number, record)
            continue
        fields = {options.column or "prompt": record} if isinstance(record, str) else record
        if not isinstance(fields, dict):
            yield Row(number, RowError(WRONG_FORMAT, "A row of prompts is a JSON object or a string, on its own line."))
            continue
        custom_id = next((fields[key] for name in ID_NAMES for key in matching(fields, [name])), None)
        try:
            column = _column(fields, options.column, first_column)
            yield Row(number, _prompt(fields, column, options), custom_id, fields)
        except RowError as error:
            yield Row(number, error, custom_id, fields)
            continue
        if first_column is None:
            first_column = column
            _announce(fields, column)


def _column(fields: Json, column: str | None, first_column: str | None) -> str:
    """A row's only field is its prompt, unless the first row had that elsewhere: then this row lacks one."""
    if column is None and "url" in fields and isinstance(fields.get("body"), dict):
        raise RowError(WRONG_FORMAT, "The row is in OpenAI's batch format, which names its model. Leave out --model.")
    names = list(fields)
    found = prompt_columns(names, column)
    is_alone = len(names) == 1 and first_column in (None, names[0]) and not matching(names, ID_NAMES)
    if column is None and is_alone:
        return names[0]
    if len(found) != 1:
        raise RowError(WRONG_FORMAT, no_single_column(names, column) if names else "The row is an empty object.")
    return found[0]


def _prompt(fields: Json, column: str, options: PromptOptions) -> Prompt:
    inputs = fields[column]
    if inputs is None or inputs == [] or (isinstance(inputs, str) and not inputs.strip()):
        raise RowError(INVALID, f"The prompt, {column!r}, is empty.")
    if not isinstance(inputs, str | dict) and not _is_conversation(inputs):
        raise RowError(INVALID, f"The prompt, {column!r}, must be a text or a list of messages.")
    for name in _pair_columns(fields, column):
        if fields[name]:
            inputs = {"text": inputs, "text_pair": fields[name]}
    own = fields.get("parameters") or {}
    if not isinstance(own, dict):
        raise RowError(INVALID, "`parameters` must be a JSON object, which only a JSONL file can hold.")
    if reserved := [key for key in own if key in RESERVED_PARAMETERS]:
        raise RowError(INVALID, f"`parameters` cannot set `{reserved[0]}`.")
    return Prompt(options.model, inputs, options.parameters | own, options.system)


def _is_conversation(inputs: Any) -> bool:
    return isinstance(inputs, list) and all(isinstance(message, dict) for message in inputs)


def _pair_columns(fields: Json, column: str) -> list[str]:
    return [name for name in matching(fields, ["text_pair"]) if name != column]


def _announce(fields: Json, column: str) -> None:
    sent = [column, *_pair_columns(fields, column)]
    others = [name for name in fields if name not in (*sent, "parameters")]
    rest = f" Copied to the results, but not sent: {', '.join(map(repr, others))}." if others else ""
    logger.info("The prompts are under %s.%s", " and ".join(map(repr, sent)), rest)
