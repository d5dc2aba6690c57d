"""Starts the CPU's tuning for a model and its draft model. On a GPU there is nothing left to tune once they load."""

import logging
from functools import partial
from typing import Literal

import torch

from deployments.engine.batched import BatchedEngine
from deployments.engine.core import EngineCore
from deployments.engine.cpu.setup import tune_for_cpu
from deployments.engine.cpu.weight_cache import CachedWeights
from deployments.engine.tuner import Tuner
from deployments.worker.loader import LoadedModel

logger = logging.getLogger(__name__)


class Tuning:
    def __init__(self) -> None:
        self._tuners: list[Tuner] = []

    def start(
        self,
        name: str,
        core: EngineCore,
        engine: BatchedEngine,
        unsaved: CachedWeights | None,
        draft: LoadedModel | None,
    ) -> None:
        """Returns once the replica may serve."""
        if engine.runner.architecture.dtype != torch.float32:
            logger.warning("%s: the fast CPU kernels compute in float32, so `dtype` turns them off", name)
            return
        self._tuners.append(Tuner(name, core, engine, partial(tune_for_cpu, unsaved=unsaved)))
        if draft and draft.batched:
            tune = partial(tune_for_cpu, unsaved=draft.unsaved)
            self._tuners.append(Tuner(f"{name}'s draft model", core, draft.batched, tune))
        for tuner in self._tuners:
            tuner.may_serve.wait()

    def state(self, engine: BatchedEngine | None) -> Literal["pending", "ready", "off"]:
        states = [tuner.state for tuner in self._tuners] or ["ready" if engine and engine.graph_sizes else "off"]
        return "pending" if "pending" in states else states[0]

    def close(self) -> None:
        for tuner in self._tuners:
            tuner.close()
