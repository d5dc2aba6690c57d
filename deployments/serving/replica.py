"""What every model's replica does under Serve: it starts, chooses its device and threads, and reports on itself."""

import asyncio
import logging
import math
import os
import sys
from collections.abc import Callable
from typing import Literal, NoReturn, TypeVar

import psutil
import ray

from deployments.config import MEGABYTE, ModelSettings
from deployments.planning.machine import limit_spinning, usable_cores
from deployments.planning.release import ModelRelease
from deployments.protocol import AdapterInfo, AdapterSource, EngineLoad, ModelInfo
from deployments.protocol.errors import LoadFailed
from deployments.serving.logs import log_through_serve
from deployments.serving.metrics import AdapterMetrics, EngineMetrics, MemoryMetrics
from deployments.serving.ports import listen_where_ray_does
from deployments.serving.posts import Post, RankPost, publish, withdraw

logger = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")
REPORT_SECONDS = 1
GPU_THREADS = 4  # enough to feed a card, where several replicas share a node


class Reporter:
    """Keeps a replica's post and its metrics up to date."""

    def __init__(
        self,
        release: ModelRelease,
        info: Callable[[], ModelInfo],
        load: Callable[[], EngineLoad],
        adapters: Callable[[], dict[AdapterSource, AdapterInfo]] = dict,
        ranks: Callable[[], list[RankPost]] = list,
    ) -> None:
        self._ranks = ranks
        self._release = release
        self._info = info
        self._load = load
        self._adapters = adapters
        self._engine_metrics = EngineMetrics(release.name)
        self._memory_metrics = MemoryMetrics(release.name)
        self._adapter_metrics = AdapterMetrics(release.name)
        self._cards = tuple(map(str, ray.get_gpu_ids()))
        self._posted = self._measure()
        publish(self._posted)
        self._task = asyncio.create_task(self._report())

    def close(self) -> None:
        self._task.cancel()
        withdraw()

    async def _report(self) -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            if (post := self._measure()) != self._posted:
                await asyncio.to_thread(publish, post)
                self._posted = post

    def _measure(self) -> Post:
        load, host, gpu = self._load(), psutil.Process().memory_info().rss, _gpu_bytes()
        ranks = tuple(self._ranks())
        host, gpu = host + sum(each.info.memory for each in ranks), gpu + sum(each.info.gpu_memory for each in ranks)
        self._engine_metrics.record(load)
        self._memory_metrics.record(host, gpu)
        adapters = self._adapters()
        self._adapter_metrics.record(adapters.values(), load.adapter_loads)
        memory = host // MEGABYTE, gpu // MEGABYTE
        return Post(self._release, self._info(), *memory, load.waiting, load.running, self._cards, adapters, ranks)


def _gpu_bytes() -> int:
    """What torch has reserved. A handler may do without torch, or be importing it on its own thread."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return sum(map(cuda.memory_reserved, range(cuda.device_count()))) if cuda and cuda.is_initialized() else 0


def exit_unhealthy(name: str, cause: object) -> NoReturn:
    """Serve would drain an unhealthy replica, which goes on holding its requests and its GPU.

    A stuck thread cannot be stopped. Once the process is gone, the ingress retries elsewhere and Serve replaces it.
    """
    logger.critical("%s: this replica failed its health check and exits: %s", name, cause)
    os._exit(1)


async def start_replica(name: str, load: Callable[[], Loaded]) -> Loaded:
    log_through_serve()
    listen_where_ray_does()
    limit_spinning()
    logger.info("%s: starting", name)
    try:
        return await asyncio.to_thread(load)
    except LoadFailed as error:
        logger.error("%s: cannot start: %s", name, error)
        raise LoadFailed(error.message) from None  # the ingress reads this last line in Serve's status


def choose_device(release: ModelRelease) -> Literal["cpu", "cuda"]:
    if not release.placement.gpus:
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return "cuda"
    problem = "Ray gave this replica a GPU, but torch finds no usable CUDA device"
    if release.needs_cuda:
        raise LoadFailed(f"{problem}, and the config says `device: cuda`; check the driver and the build of torch")
    logger.warning("%s: %s, so it runs on the CPU", release.name, problem)
    return "cpu"


def choose_threads(model: ModelSettings, device: str, ranks_here: int = 1) -> int:
    """For a replica, or for one of its ranks. Ray sets OMP_NUM_THREADS=1 for one that reserves less than a core."""
    if model.threads:
        return model.threads
    cores = max(usable_cores() // ranks_here, 1)
    if model.cpus and model.cpus >= 1:
        return min(cores, max(math.floor(model.cpus / model.tensor_parallel), 1))
    return min(cores, GPU_THREADS) if device == "cuda" else cores
