"""A rank's card."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from deployments.engine.cuda.device import Gpu, Replay
from deployments.engine.parallel.collectives import least, traffic
from deployments.protocol.errors import LoadFailed
from deployments.protocol.status import FastPath


class RankGpu(Gpu):
    """Gives every rank the figures and the failures of the worst card, so that all take the same decisions."""

    def __init__(self, own: Gpu) -> None:
        self._own = own
        self.fuses = own.fuses

    def spare_bytes(self, device: torch.device) -> int:
        return least(self._own.spare_bytes(device))

    def peak_bytes(self, run: Callable[[], object], devices: Iterable[torch.device]) -> dict[torch.device, int]:
        with _failing_together(torch.OutOfMemoryError("another rank ran out of memory")):
            peaks = self._own.peak_bytes(run, devices)
        return {device: -least(-peak) for device, peak in peaks.items()}

    def begin_graphs(self, fast_paths: list[FastPath]) -> None:
        """A graph must hold the real collectives, so from here on the ranks make even their self-checks together."""
        digest = zlib.crc32(repr(fast_paths).encode())
        if least(digest) != -least(-digest):
            raise LoadFailed("the ranks' cards allow different kernels; set `accelerator_type`, or `compile: false`")
        traffic.is_together = True

    def capture(self, run: Callable[[], None]) -> Replay:
        with _failing_together(RuntimeError("another rank could not capture it")):
            return self._own.capture(run)


@contextmanager
def _failing_together(failure: Exception) -> Iterator[None]:
    """Raises it if the block has raised on any other rank."""
    try:
        yield
    except Exception:
        least(0)
        raise
    if not least(1):
        raise failure
