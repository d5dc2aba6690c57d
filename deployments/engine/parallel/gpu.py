"""A rank's card."""

from collections.abc import Callable, Iterable

import torch

from deployments.engine.cuda.device import Gpu, Replay
from deployments.engine.parallel.collectives import least


class RankGpu(Gpu):
    """Gives every rank the figures of the fullest card, so that all choose the same step and the same cache."""

    def __init__(self, own: Gpu) -> None:
        self._own = own
        self.fuses = own.fuses

    def spare_bytes(self, device: torch.device) -> int:
        return least(self._own.spare_bytes(device))

    def peak_bytes(self, run: Callable[[], object], devices: Iterable[torch.device]) -> dict[torch.device, int]:
        return {device: -least(-peak) for device, peak in self._own.peak_bytes(run, devices).items()}

    def capture(self, run: Callable[[], None]) -> Replay:
        return self._own.capture(run)
