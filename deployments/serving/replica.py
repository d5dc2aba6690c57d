"""What every model's replica does under Serve: it starts, chooses its device and threads, and reports on itself."""

import asyncio
import logging
import math
from collections.abc import Callable
from typing import Literal, TypeVar

from deployments.config import ModelSettings, Settings
from deployments.planning.machine import limit_spinning, usable_cores
from deployments.protocol import EngineLoad, ModelInfo
from deployments.protocol.errors import LoadFailed
from deployments.serving.logs import log_through_serve
from deployments.serving.metrics import EngineMetrics
from deployments.serving.monitor import post_info, withdraw_info

logger = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")
REPORT_SECONDS = 1
GPU_THREADS = 4  # enough to feed a card, where several replicas share a node


class Reporter:
    """Keeps a replica's entry in /info and its engine's metrics up to date."""

    def __init__(self, name: str, info: Callable[[], ModelInfo], load: Callable[[], EngineLoad]) -> None:
        self._info = info()
        post_info(self._info)
        self._task = asyncio.create_task(self._report(EngineMetrics(name), info, load))

    def close(self) -> None:
        self._task.cancel()
        withdraw_info()

    async def _report(
        self, metrics: EngineMetrics, info: Callable[[], ModelInfo], load: Callable[[], EngineLoad]
    ) -> None:
        while True:
            metrics.record(load())
            if self._info.compiled == "pending" and (current := info()) != self._info:
                await asyncio.to_thread(post_info, current)
                self._info = current
            await asyncio.sleep(REPORT_SECONDS)


async def start_replica(name: str, load: Callable[[], Loaded]) -> Loaded:
    log_through_serve()
    limit_spinning()
    logger.info("%s: starting", name)
    try:
        return await asyncio.to_thread(load)
    except LoadFailed as error:
        logger.error("%s: cannot start: %s", name, error)
        raise LoadFailed(error.message) from None  # the ingress reads this last line in Serve's status


def choose_device(name: str, settings: Settings, gpus: float) -> Literal["cpu", "cuda"]:
    if not gpus:
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return "cuda"
    problem = "Ray gave this replica a GPU, but torch finds no usable CUDA device"
    if settings.device == "cuda":
        raise LoadFailed(f"{problem}, and the config says `device: cuda`; check the driver and the build of torch")
    logger.warning("%s: %s, so it runs on the CPU", name, problem)
    return "cpu"


def choose_threads(model: ModelSettings, device: str) -> int:
    """Ray sets OMP_NUM_THREADS=1 for a replica that reserves less than a core."""
    if model.threads:
        return model.threads
    if model.cpus and model.cpus >= 1:
        return min(usable_cores(), math.floor(model.cpus))
    return min(usable_cores(), GPU_THREADS) if device == "cuda" else usable_cores()
