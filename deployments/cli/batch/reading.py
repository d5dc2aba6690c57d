"""Opens the input file, and hands its lines to the reader of its format."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from deployments.cli.batch.jsonl import read_jsonl
from deployments.cli.batch.openai_format import request_rows
from deployments.cli.batch.prompts import PromptOptions, prompt_rows
from deployments.cli.batch.rows import BatchError, Row
from deployments.cli.batch.table import Table

TABLE_SUFFIXES = (".csv", ".tsv")
JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
ENCODING_REMEDY = (
    'Save it as UTF-8 ("CSV UTF-8" in Excel), or give its encoding: '
    '--encoding cp1252 for Excel\'s plain "CSV" in Western languages, --encoding utf-16 for its "Unicode Text".'
)


class InputFile:
    """It is read once, from start to end, so it may be a pipe."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.path = path
        self.encoding = encoding
        self.delimiter = ","  # a table's own, once it has been read

    def rows(self, prompts: PromptOptions | None) -> Iterator[Row]:
        """Without `prompts`, the file is in OpenAI's batch format."""
        suffix = self.path.suffix.lower()
        if suffix in WORKBOOK_SUFFIXES:
            raise BatchError(f'{self.path} is a workbook. Save its sheet as "CSV UTF-8", and give that file.')
        lines = self._lines()
        head = []
        for line in lines:
            head.append(line)
            if line.strip():
                break
        else:
            return
        if "\0" in head[-1]:
            raise BatchError(f"{self.path} has NUL bytes, so it is not {self.encoding} text. {ENCODING_REMEDY}")
        lines = chain(head, lines)
        if suffix in JSONL_SUFFIXES or (suffix not in TABLE_SUFFIXES and head[-1].lstrip().startswith("{")):
            records = read_jsonl(lines)
            yield from prompt_rows(records, prompts) if prompts else request_rows(records)
        elif prompts:
            table = Table(lines, prompts.column)
            self.delimiter = table.delimiter
            yield from prompt_rows(table.records(), prompts.with_column(table.column))
        else:
            raise BatchError(f"{self.path} is not OpenAI's batch JSONL. For a file of prompts, add --model NAME.")

    def _lines(self) -> Iterator[str]:
        """Every line ending becomes a line feed, also within a cell, so that it does not matter who saved the file."""
        try:
            with self.path.open(encoding=self.encoding) as file:
                for line in file:
                    yield line.removeprefix("\ufeff")  # files that were joined have a BOM in the middle too
        except LookupError:
            raise BatchError(f"--encoding: there is no text encoding named '{self.encoding}'.") from None
        except UnicodeDecodeError as error:
            near = error.object[max(0, error.start - 20) : error.end + 10]
            raise BatchError(f"{self.path} is not {self.encoding} text, near {near!r}. {ENCODING_REMEDY}") from None
        except UnicodeError as error:
            raise BatchError(f"{self.path} is not {self.encoding} text: {error}. {ENCODING_REMEDY}") from None
        except OSError as error:
            raise BatchError(f"Cannot read {self.path}: {error.strerror}.") from None
