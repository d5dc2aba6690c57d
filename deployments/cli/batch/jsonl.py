"""Reads and writes JSON Lines."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from deployments.cli.batch.rows import MALFORMED, BatchError, RowError

Records = Iterator[tuple[int, Any]]  # each row's number, and its value or the RowError that stands for it


def read_jsonl(lines: Iterable[str]) -> Records:
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for position, (number, line) in enumerate(filled):
        if position == 0 and line.strip() in ("[", "[{", "{"):
            raise BatchError(
                "The input is JSON spread over several lines, but JSONL has one row on each line. "
                "Convert a list with `jq -c '.[]'`, or objects with `jq -c .`"
            )
        yield number, _parse(line)


def to_line(value: Any) -> bytes:
    # Half of a surrogate pair has no UTF-8. Its backslash escape is also how JSON spells it.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _parse(line: str) -> Any:
    try:
        value = json.loads(line.rstrip())
        json.dumps(value, allow_nan=False)
    except json.JSONDecodeError as error:
        return RowError(MALFORMED, f"The line is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}.")
    except ValueError:
        return RowError(MALFORMED, "The line has NaN, Infinity or a number that is too large for JSON.")
    except RecursionError:
        return RowError(MALFORMED, "The line's JSON is nested too deeply.")
    return value
