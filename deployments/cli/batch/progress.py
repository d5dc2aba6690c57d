"""Shows how far the run is, as a bar on a terminal and as a line now and then in a log."""

import asyncio
import sys
import time
from collections.abc import Callable

from tqdm import tqdm

from deployments.cli.batch.rows import Json

REFRESH_SECONDS = 0.2
LOG_SECONDS = 10
LISTED_ERRORS = 5


class Progress:
    def __init__(self, total: int, done: int) -> None:
        self.total = total
        self.done = self.done_before = done
        self.failed = 0
        self._first_errors: dict[str, tuple[int, str]] = {}  # by code: the row and its message

    def count(self, number: int, error: Json | None) -> None:
        self.done += 1
        if error:
            self.failed += 1
            code, found = str(error["code"]), (number, error["message"])
            self._first_errors[code] = min(self._first_errors.get(code, found), found)

    def first_errors(self) -> list[str]:
        """The first row with each kind of error."""
        listed = sorted(self._first_errors.values())[:LISTED_ERRORS]
        return [f"Row {number}: {' '.join(message.split())[:300]}" for number, message in listed]

    async def show(self, activity: Callable[[], str]) -> None:
        """Runs until it is cancelled."""
        start = time.monotonic()
        on_terminal = sys.stderr.isatty()
        # The rate is the whole run's average, since the rows of a batch tend to end together.
        bar = tqdm(
            total=self.total, initial=self.done, unit="row", smoothing=0, dynamic_ncols=True, disable=not on_terminal
        )

        def draw(doing: str) -> None:
            postfix = ", ".join(filter(None, [f"{self.failed} failed", doing]))
            if on_terminal:
                bar.n = self.done
                bar.set_postfix_str(postfix)
            else:
                seconds = time.monotonic() - start
                line = tqdm.format_meter(
                    self.done, self.total, seconds, ascii=True, unit="row", postfix=postfix, initial=self.done_before
                )
                print(line, file=sys.stderr, flush=True)

        try:
            while True:
                draw(activity())
                await asyncio.sleep(REFRESH_SECONDS if on_terminal else LOG_SECONDS)
        finally:
            draw("")
            bar.close()
