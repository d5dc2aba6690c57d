"""A replica's ranks as its scheduler sees them. If one fails, all are ended."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from deployments.protocol.errors import LoadFailed, Unavailable
from deployments.protocol.status import FastPath, RankInfo

logger = logging.getLogger(__name__)

SILENT_SECONDS = 30  # for which a rank's process may leave the watch unanswered
_SILENT_WHILE_LOADING = 300  # an import, or a driver's start, can hold the interpreter lock for long
_WATCH_SECONDS = 0.5


@dataclass(frozen=True)
class Pulse:
    """What a rank reports twice a second, even in the middle of a step."""

    info: RankInfo
    progress: int = 0  # it grows with every layer that is computed
    compiled: Literal["pending", "ready", "off"] = "off"
    fast_paths: tuple[FastPath, ...] = ()
    graph_sizes: tuple[int, ...] = ()
    media_hits: int = 0
    media_misses: int = 0


class RankProcess(Protocol):
    """The process of a worker.rank.Rank. Its futures fail once it has ended."""

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Calls run one at a time, in the order that they were made."""

    def pulse(self) -> Future[Pulse | None]:
        """It does not wait for those calls. None means that the process is still starting."""

    def kill(self) -> None: ...


class RankGroup:
    """Any thread may use it. Once a rank has failed, all that waits raises Unavailable."""

    def __init__(self, name: str, processes: Sequence[RankProcess]) -> None:
        self.size = len(processes)
        self.pulses: list[Pulse] = []  # the latest of each rank
        self.on_progress: Callable[[], None] = lambda: None
        self._name = name
        self._processes = processes
        self._patience: float = _SILENT_WHILE_LOADING
        self._ended: Future[str] = Future()  # with the cause
        self._lock, self._refreshing = threading.Lock(), threading.Lock()
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()

    def call(self, rank: int, method: str, *arguments: Any) -> Future[Any]:
        return self._processes[rank].call(method, *arguments)

    def call_all(self, method: str, *arguments: Any) -> list[Any]:
        return self.results([self.call(rank, method, *arguments) for rank in range(self.size)])

    def results(
        self,
        futures: Sequence[Future[Any]],
        *,
        patience: float = math.inf,
        is_failure: Callable[[Any], bool] = lambda _: False,
    ) -> list[Any]:
        """Fails the group at the first error, since the other ranks may be waiting for that one.

        For the same reason, they have only SILENT_SECONDS after a result that `is_failure`. The futures begin with
        those of the ranks, in order.
        """
        pending = set(futures)
        while pending:
            done, _ = wait([*pending, self._ended], 1, FIRST_COMPLETED)
            self.check_health()
            # Counted, and not read from a clock, so that a machine which was suspended goes on as before.
            if not done and (patience := patience - 1) <= 0:
                late = next(rank for rank, future in enumerate(futures) if future in pending)
                raise self.fail(f"rank {late} has stopped answering")
            for future in done:
                if error := future.exception():
                    raise self._failure_of(error)
                if is_failure(future.result()):
                    patience = min(patience, SILENT_SECONDS)
            pending -= done
        return [future.result() for future in futures]

    def begin_serving(self) -> None:
        self._patience = SILENT_SECONDS
        self.refresh()

    def refresh(self) -> None:
        """Brings `pulses` up to date."""
        with self._refreshing:  # or an older answer could overwrite a newer one
            pulses = self.results([each.pulse() for each in self._processes], patience=self._patience)
            if None not in pulses:
                before, self.pulses = self.pulses, pulses
                if [each.progress for each in before] != [each.progress for each in pulses]:
                    self.on_progress()

    def check_health(self) -> None:
        if self._ended.done():
            raise Unavailable(self._ended.result())

    def fail(self, cause: str) -> Unavailable:
        if self._end(cause):
            logger.error("%s: ending all %d ranks, since %s", self._name, self.size, cause)
        return Unavailable(self._ended.result())

    def close(self) -> None:
        self._end("the replica is closing")

    def _failure_of(self, error: BaseException) -> Exception:
        if isinstance(error, LoadFailed):
            self._end(error.message)
            return LoadFailed(error.message)  # without what the rank's process has wrapped it in
        return self.fail(f"a rank has failed ({type(error).__name__}: {error})")

    def _end(self, cause: str) -> bool:
        with self._lock:
            if self._ended.done():
                return False
            self._ended.set_result(cause)
            for process in self._processes:
                process.kill()
        return True

    def _watch(self) -> None:
        while not wait([self._ended], _WATCH_SECONDS).done:
            try:
                self.refresh()
            except (Unavailable, LoadFailed):
                return
