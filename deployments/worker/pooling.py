"""One replica of an embedding model or a classifier, without Ray: texts in, vectors out."""

import asyncio
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import torch
import transformers

from deployments.config import ModelSettings
from deployments.engine.cpu.builds import Builder
from deployments.engine.cpu.kernels import build_kernels, load_kernels
from deployments.engine.pooling.core import PoolingCore, TextFailed
from deployments.engine.pooling.scheduler import PoolingScheduler
from deployments.engine.tasks import layers_of
from deployments.loading.failures import explaining
from deployments.loading.heap import return_memory
from deployments.protocol import EngineLoad, ModelInfo, PoolingRequest, PoolingResult, TokenizedText
from deployments.protocol.errors import InvalidRequest, Overloaded
from deployments.worker.pooling_loader import load

logger = logging.getLogger(__name__)

_STEP_TOKENS = {"cpu": 1024, "cuda": 16384}
_TURN_SECONDS = 0.02  # one turn of the tokenizer, so that a long list holds up no other request


class PoolingWorker:
    """The constructor blocks while the model downloads and loads."""

    def __init__(
        self, name: str, settings: ModelSettings, device: str, *, gpu_share: float = 1.0, threads: int | None = None
    ) -> None:
        self._name = name
        self._settings = settings
        self._device = device
        self._open = 0
        if threads := threads or settings.threads:
            torch.set_num_threads(threads)
        transformers.logging.disable_progress_bar()
        started = time.monotonic()
        logger.info("Loading %s on %s", name, device)
        self._model_thread = ThreadPoolExecutor(1, "engine")
        self._tokenizer_thread = ThreadPoolExecutor(1, "tokenizer")
        with explaining("the model"):
            self.loaded = self._model_thread.submit(load, name, settings, device, gpu_share).result()
        scheduler = PoolingScheduler(settings.step_tokens or _STEP_TOKENS[device], settings.max_batch)
        self._core = core = PoolingCore(self.loaded.runner, scheduler, self._model_thread)
        for layer in layers_of(self.loaded.model):
            layer.register_forward_pre_hook(lambda *_: core.note_progress())
        self._dtype = str(self.loaded.model.dtype).removeprefix("torch.")
        self._closing = threading.Event()
        self._tuning: Literal["pending", "ready", "off"] = "off"
        if settings.compile and device == "cpu":
            self._start_tuning()
        logger.info(
            "Loaded %s in %.0f s: pooling engine, %s on %s", name, time.monotonic() - started, self._dtype, device
        )

    async def pool(self, request: PoolingRequest) -> PoolingResult:
        self._check(request)
        if self._open >= self._settings.capacity:
            raise Overloaded(f"'{self._name}' has {self._settings.max_queue} requests waiting already (max_queue)")
        self._open += 1
        arrived = time.monotonic()
        try:
            texts = await self._tokenize(request)
            values, began = await self._core.run(texts)
        except TextFailed as failure:
            field = request.fields[failure.row]
            raise type(failure.error)(f"`{field}`: {failure.error.message}", field) from None
        finally:
            self._open -= 1
        if request.task == "embed":
            values = self._finish_embeddings(values, request)
        seconds = began - arrived, time.monotonic() - began
        return PoolingResult(values, sum(map(len, texts)), self.loaded.classifier, *seconds)

    def info(self) -> ModelInfo:
        loaded = self.loaded
        return ModelInfo(
            engine="pooling",
            compiled=self._tuning,
            fast_paths=loaded.runner.fast_paths,
            device=self._device,
            dtype=self._dtype,
            max_context=loaded.context,
            dimensions=None if loaded.classifier else loaded.dimensions,
            prompt_names=tuple(loaded.config.prompts),
            classifier=loaded.classifier,
        )

    def load(self) -> EngineLoad:
        return self._core.load()

    def check_health(self) -> None:
        self._core.check_health()

    def close(self) -> None:
        self._closing.set()
        self._tokenizer_thread.shutdown(wait=False)
        self._model_thread.shutdown(wait=False)

    def _check(self, request: PoolingRequest) -> None:
        """Refuses what this checkpoint cannot do, before any work is spent on it."""
        name, classifier, width = self._name, self.loaded.classifier, self.loaded.runner.width
        if request.dimensions and request.dimensions > width:
            raise InvalidRequest(f"`dimensions` is {request.dimensions}, but '{name}' has {width}.", "dimensions")
        if classifier is None:
            return
        labels = ", ".join(classifier.labels[:10]) + (", ..." if width > 10 else "")
        if request.task == "rerank" and width > 1:
            raise InvalidRequest(
                f"Reranking needs a model with one score, but '{name}' has {width} labels ({labels}). "
                f"It answers POST /models/{name} and /predict."
            )
        if request.task == "zero_shot" and (classifier.entailment is None or width == 1):
            raise InvalidRequest(
                f"Zero-shot classification needs an NLI model, with an entailment label; '{name}' has {labels}.",
                "candidate_labels",
            )

    async def _tokenize(self, request: PoolingRequest) -> list[TokenizedText]:
        texts: list[TokenizedText] = []

        def take_turn() -> None:
            deadline = time.monotonic() + _TURN_SECONDS
            while len(texts) < len(request.inputs) and time.monotonic() < deadline:
                texts.append(self.loaded.codec.encode(request, len(texts)))

        while len(texts) < len(request.inputs):
            await asyncio.wrap_future(self._tokenizer_thread.submit(take_turn))
        return texts

    def _finish_embeddings(self, vectors: np.ndarray, request: PoolingRequest) -> np.ndarray:
        """A request's `dimensions` keeps a unit vector's length, as at OpenAI. The checkpoint's own cut does not."""
        normalizes = self.loaded.config.normalizes if request.normalize is None else request.normalize
        width = request.dimensions or self.loaded.dimensions
        if normalizes:
            measured = vectors[:, :width] if request.normalize or request.dimensions else vectors
            vectors = vectors / np.maximum(np.linalg.norm(measured, axis=1, keepdims=True), 1e-12)
        return np.ascontiguousarray(vectors[:, :width])

    def _start_tuning(self) -> None:
        if self._dtype != "float32":
            logger.warning("%s: the fast CPU kernels compute in float32, so `dtype` turns them off", self._name)
            return
        self._tuning = "pending"
        threading.Thread(target=self._tune, name="tuner", daemon=True).start()

    def _tune(self) -> None:
        """The replica serves on plain torch while the kernels are built."""
        try:
            load_kernels(build_kernels(Builder(self._closing)))
            self._model_thread.submit(self.loaded.runner.adopt_kernels).result()
        except Exception as error:
            self._tuning = "off"
            if not self._closing.is_set():
                logger.warning("%s: serving without the CPU kernels: %s: %s", self._name, type(error).__name__, error)
        else:
            return_memory()  # that the old weights took
            self._tuning = "ready"
