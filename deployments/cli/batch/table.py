"""Reads a CSV file as spreadsheets save it: finds its delimiter and its header, and names the cells of each row."""

import csv
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from deployments.cli.batch.jsonl import Records
from deployments.cli.batch.prompts import no_single_column, prompt_columns
from deployments.cli.batch.rows import MALFORMED, BatchError, RowError

logger = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
# For a file with one column. Where spreadsheets separate with semicolons they do not quote a comma, and the reverse,
# so no character may split its lines. The csv module needs one, and Unicode promises never to assign this one.
NO_DELIMITER = "\uffff"
HEAD_LINES = 30  # the header is looked for among these
EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
# The heading of a lone column needs no --column if all its words are among these, as in `Review text`.
HEADING_WORD = (
    "(body|comment|content|description|document|feedback|input|instruction|message|prompt|queries|query|question"
    "|review|sentence|text|title|tweet|user)s?"
)
USUAL_HEADING = re.compile(f"{HEADING_WORD}([ _-]?{HEADING_WORD})*", re.IGNORECASE)
HEADER_REMEDY = (
    "If the first row is a title, remove it. If it is already a prompt, add a row above it that says: prompt"
)

Cells = list[str] | RowError


class Table:
    def __init__(self, lines: Iterator[str], column: str | None) -> None:
        csv.field_size_limit(2**31 - 1)
        head, delimiters = list(islice(lines, HEAD_LINES)), DELIMITERS
        if hint := EXCEL_HINT.fullmatch(head[0]):
            head, delimiters = head[1:], hint[1]
        self.delimiter, position, header = _find_header(head, delimiters, column)
        self._names = [name.strip() for name in header]
        names = [name for name in self._names if name]
        self.column = _prompt_column(names, column, _has_columns_below(head, delimiters, position))
        self._keys = [
            name if name and name not in self._names[:index] else f"{name} (column {index + 1})".strip()
            for index, name in enumerate(self._names)
        ]
        # A header typed as `a, b` shows that a space after a delimiter is not part of the cell.
        spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:] if name)
        rows = _split(chain(head, lines), self.delimiter if len(header) > 1 else NO_DELIMITER, spaced)
        self._rows = islice(enumerate(rows, 1), position + 1, None)

    def records(self) -> Records:
        first_width = None
        for number, cells in self._rows:
            if isinstance(cells, RowError):
                yield number, cells
            elif _filled(cells):
                first_width = first_width or len(cells)
                yield number, self._name_cells(cells, first_width)

    def _name_cells(self, cells: list[str], first_width: int) -> dict[str, str] | RowError:
        """Some programs end every row but the header with a delimiter, so the first row's width is allowed too."""
        width = len(self._names)
        if _filled(cells[width:]) or len(cells) > max(width, first_width):
            problem = f"The row has {len(cells)} cells, but the header has {width}."
            return RowError(MALFORMED, f"{problem} A cell that holds {self.delimiter!r} must be in double quotes.")
        padded = cells + [""] * (width - len(cells))
        columns = zip(self._names, self._keys, padded, strict=False)
        return {key: cell for name, key, cell in columns if name or cell.strip()}


def _split(lines: Iterable[str], delimiter: str, spaced: bool = False) -> Iterator[Cells]:
    """A stray quote takes the lines after it into its cell. Once that ends in an error, they are read again."""
    source = iter(lines)
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(source, None)) is not None:
            taken.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True):
                taken.clear()
                yield cells
            return
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            taken.clear()
            yield RowError(MALFORMED, 'A cell that starts with " must end with one, and double each one within it.')


def _filled(cells: Cells) -> int:
    return 1 if isinstance(cells, RowError) else sum(bool(cell.strip()) for cell in cells)


def _find_header(head: list[str], delimiters: str, column: str | None) -> tuple[str, int, list[str]]:
    """Returns the delimiter, the header's position among the rows, and its cells.

    The header is the first row that names the prompt's column and has only titles above it, or else the first row.
    """
    named, unnamed = [], []
    for delimiter in delimiters:
        rows = list(_split(head, delimiter))
        for position, cells in enumerate(rows):
            if isinstance(cells, RowError) or not _filled(cells):
                continue
            above = [_filled(row) for row in rows[:position]]
            # A title has fewer cells than the header. Above a single column, only an empty row sets it apart.
            below_titles = not any(above) or max(above) < _filled(cells) or (max(above) == 1 and not above[-1])
            if below_titles and prompt_columns([_unquoted(cell) for cell in cells], column):
                named.append((delimiter, position, cells, any(above)))
            elif not any(above):
                unnamed.append((delimiter, position, cells, False))
    if not named and not unnamed:
        raise BatchError("The table has no header. Its first row must name its columns.")
    delimiter, position, cells, has_titles = min(named or unnamed, key=lambda found: (found[1], -len(found[2])))
    if has_titles:
        logger.info("The header is in row %d, so the rows above it are left out.", position + 1)
    return delimiter, position, [_unquoted(cell) for cell in cells]


def _unquoted(cell: str) -> str:
    """The csv module leaves the quotes on a cell that follows a space."""
    return re.sub(r'^( +)"(.*)"\s*$', r"\1\2", cell)


def _has_columns_below(head: list[str], delimiters: str, position: int) -> bool:
    """Whether some delimiter gives every row below the header the same several cells."""
    for delimiter in delimiters:
        rows = [row for row in islice(_split(head, delimiter), position + 1, None) if isinstance(row, list) and row]
        if len(set(map(len, rows))) == 1 and max(map(_filled, rows)) > 1:
            return True
    return False


def _prompt_column(names: list[str], column: str | None, has_columns_below: bool) -> str:
    found = prompt_columns(names, column)
    if len(found) == 1:
        return found[0]
    # A lone heading may also be the first prompt of a file without a header, or the title of a wider table.
    if column is None and len(names) == 1 and USUAL_HEADING.fullmatch(names[0]) and not has_columns_below:
        return names[0]
    raise BatchError(no_single_column(names, column) + ("" if found or column else f"\n{HEADER_REMEDY}"))
