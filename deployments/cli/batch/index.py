"""The input's rows, and where the result of each one is in the output file.

They are kept in a temporary SQLite database, so that memory does not grow with the file, and so that a change to the
input file does not reach a run that is under way.
"""

import hashlib
import json
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import replace

from deployments.cli.batch.rows import DUPLICATE, MALFORMED, WRONG_FORMAT, BatchError, Request, Row, RowError

ID_PREFIX = "modelyard_"
SCHEMA = """
CREATE TABLE rows (number INTEGER PRIMARY KEY, digest TEXT, id TEXT UNIQUE, custom_id TEXT UNIQUE, row BLOB);
CREATE INDEX repeats ON rows (digest, number);
CREATE TABLE results (id TEXT PRIMARY KEY, offset INTEGER);
"""


class Index:
    """A result's `id` is a hash of what its row asks for, with a count for rows that ask for the same.

    So a result is found again after rows were added or moved, and is never taken for that of another request.
    """

    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # on disk once it outgrows its cache, and gone when the process ends
        self._db.executescript(SCHEMA)
        self.total = 0

    def close(self) -> None:
        self._db.close()

    def load(self, rows: Iterable[Row]) -> None:
        understood, first_problem = False, None
        for row in rows:
            self._add(row)
            if isinstance(row.task, RowError) and row.task.code in (MALFORMED, WRONG_FORMAT):
                first_problem = first_problem or f"Row {row.number}: {row.task.message}"
            else:
                understood = True
        if not understood:
            raise BatchError(f"No row can be read. {first_problem}" if first_problem else "The input has no rows.")

    def has(self, result_id: str) -> bool:
        return self._db.execute("SELECT 1 FROM rows WHERE id = ?", [result_id]).fetchone() is not None

    def set_offset(self, result_id: str, offset: int) -> None:
        self._db.execute("INSERT OR REPLACE INTO results VALUES (?, ?)", [result_id, offset])

    def count_answered(self) -> int:
        return self._db.execute("SELECT count(*) FROM results").fetchone()[0]

    def answered(self) -> Iterator[tuple[str, Row, int]]:
        """In the input's order: each result's id, its row, and its offset in the output file."""
        for result_id, row in self._db.execute("SELECT id, row FROM rows ORDER BY number"):
            if (offset := self._offset(result_id)) is not None:
                yield result_id, pickle.loads(row), offset

    def missing(self) -> Iterator[tuple[str, Row]]:
        for result_id, row in self._db.execute("SELECT id, row FROM rows ORDER BY number"):
            if self._offset(result_id) is None:
                yield result_id, pickle.loads(row)

    def _offset(self, result_id: str) -> int | None:
        found = self._db.execute("SELECT offset FROM results WHERE id = ?", [result_id]).fetchone()
        return found and found[0]

    def _add(self, row: Row) -> None:
        custom_id = None  # only OpenAI's format demands that it is unique
        if isinstance(row.task, Request) and row.custom_id is not None:
            custom_id = json.dumps(row.custom_id)
            if first := self._db.execute("SELECT number FROM rows WHERE custom_id = ?", [custom_id]).fetchone():
                error = RowError(DUPLICATE, f"Row {first[0]} has the same `custom_id`.")
                row, custom_id = replace(row, task=error), None
        asked = row.number if isinstance(row.task, RowError) else [custom_id, vars(row.task)]
        digest = hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:24]
        last = self._db.execute("SELECT id FROM rows WHERE digest = ? ORDER BY number DESC", [digest]).fetchone()
        result_id = f"{ID_PREFIX}{digest}_{int(last[0].rpartition('_')[2]) + 1 if last else 0}"
        values = [row.number, digest, result_id, custom_id, pickle.dumps(row)]
        self._db.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", values)
        self.total += 1
