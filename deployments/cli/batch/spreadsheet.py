"""An output file named *.csv or *.tsv: the input's columns, and each row's output or error beside them."""

import csv
import io
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from deployments.cli.batch.results import Results, scratch_path
from deployments.cli.batch.rows import BatchError, Json

OWN_COLUMNS = ("output", "error")


class Spreadsheet:
    """It is made from the JSONL results, which stay beside it as the record of what has been done."""

    def __init__(self, path: Path, results: Results, delimiter: str) -> None:
        self._path = path
        self._results = results
        self._delimiter = "\t" if path.suffix.lower() == ".tsv" else delimiter

    def check(self) -> None:
        """Refuses a file that is not exactly what `write` would make of the results so far."""
        if not self._path.exists() or not self._path.stat().st_size:
            return
        with self._path.open("rb") as file:
            if not all(file.read(len(line)) == line for line in self._lines()) or file.read(1):
                raise BatchError(
                    f"{self._path} was not written by `modelyard batch`, or has been changed since, "
                    "so it is left as it is. Move it away, or choose another OUT."
                )

    def remove(self) -> None:
        """Called before the results change, after which `check` would no longer know the file."""
        self._path.resolve().unlink(missing_ok=True)

    def write(self) -> None:
        target = self._path.resolve()
        with scratch_path(target).open("wb") as file:
            file.writelines(self._lines())
        scratch_path(target).replace(target)

    def _lines(self) -> Iterator[bytes]:
        names = list({name: None for result in self._results for name in _input(result)})
        header = [f"{name} (input)" if name in OWN_COLUMNS else name for name in names] + list(OWN_COLUMNS)
        yield "\ufeff".encode()  # without a BOM, Excel does not read the file as UTF-8
        for cells in chain([header], (_cells(result, names) for result in self._results)):
            line = io.StringIO()
            csv.writer(line, delimiter=self._delimiter).writerow(cells)
            yield line.getvalue().encode(errors="backslashreplace")


def _input(result: Json) -> Json:
    return result.get("input") or {}


def _cells(result: Json, names: list[str]) -> list[str]:
    error = result["error"] and f"Row {result['row']}: {result['error']['message']}"
    return [_text(value) for value in (*map(_input(result).get, names), result.get("output"), error)]


def _text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
