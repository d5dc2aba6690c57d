"""The output file. Each result is appended as it arrives, so the file is also the record of what has been done."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from deployments.cli.batch.index import ID_PREFIX, Index
from deployments.cli.batch.jsonl import to_line
from deployments.cli.batch.rows import BatchError, Json, Row

LINE_START = b'{"id": "' + ID_PREFIX.encode()
OUTCOME_KEYS = ("output", "response", "error")


class Results:
    """Nothing in the file changes before `rewrite` or `append`."""

    def __init__(self, path: Path, index: Index) -> None:
        self.path = path
        self._index = index
        self._created = not path.exists()
        self._file: BinaryIO = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Another run may have put a new file in its place between the opening and the locking.
            is_ours = os.path.samestat(os.fstat(self._file.fileno()), path.stat())
        except BlockingIOError:
            is_ours = False
        if not is_ours:
            self._file.close()
            raise BatchError(f"Another `modelyard batch` is writing {path}.")

    def close(self) -> None:
        with self._file:
            if self._created and not self.path.stat().st_size:
                self.path.unlink()

    def __iter__(self) -> Iterator[Json]:
        return (result for _, result in self._read())

    def resume(self) -> int:
        """Tells the index which rows have succeeded before. Returns how many such results match no row."""
        unmatched = 0
        for offset, result in self._read():
            if result["error"] is None and self._index.has(result["id"]):
                self._index.set_offset(result["id"], offset)
            elif result["error"] is None:
                unmatched += 1
        return unmatched

    def append(self, result_id: str, row: Row, outcome: Json) -> None:
        self._index.set_offset(result_id, self._file.seek(0, os.SEEK_END))
        self._file.write(_line(result_id, row, outcome))
        self._file.flush()

    def rewrite(self) -> None:
        """Leaves only the results that the index knows, in the input's order. A kill leaves the old file or the new."""
        target = self.path.resolve()
        scratch = scratch_path(target)
        new = scratch.open("w+b")
        try:
            fcntl.flock(new, fcntl.LOCK_EX)
            shutil.copymode(target, scratch)
            for result_id, row, offset in self._index.answered():
                self._file.seek(offset)
                self._index.set_offset(result_id, new.tell())
                new.write(_line(result_id, row, json.loads(self._file.readline())))
            new.flush()
            os.fsync(new.fileno())
            scratch.replace(target)
        except BaseException:
            scratch.unlink(missing_ok=True)
            new.close()
            raise
        self._file.close()
        self._file = new

    def _read(self) -> Iterator[tuple[int, Json]]:
        offset = self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if result := _parse(line):
                yield offset, result
            elif line.strip() and not _is_torn(line):
                raise BatchError(
                    f"Line {number} of {self.path} is not a result of `modelyard batch`, so the file is left as it is. "
                    "Choose another OUT."
                )
            offset += len(line)


def scratch_path(target: Path) -> Path:
    """Where a file is written before it takes the place of `target`. The next run reuses what a kill left there."""
    return target.with_name(f".{target.name}.modelyard")


def _line(result_id: str, row: Row, outcome: Json) -> bytes:
    result = {"id": result_id, "custom_id": row.custom_id, "row": row.number}
    if row.fields is not None:
        result["input"] = row.fields
    return to_line(result | {key: outcome[key] for key in OUTCOME_KEYS if key in outcome})


def _parse(line: bytes) -> Json | None:
    try:
        result = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if isinstance(result, dict) and result.keys() >= {"id", "custom_id", "row", "response", "error"}:
        return result if str(result["id"]).startswith(ID_PREFIX) else None
    return None


def _is_torn(line: bytes) -> bool:
    """Whether this is the start of a result that a kill cut short."""
    return not line.endswith(b"\n") and LINE_START.startswith(line[: len(LINE_START)])
