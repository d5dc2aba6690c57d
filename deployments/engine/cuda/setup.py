"""Brings in the GPU's fast paths while a model loads. Each must pass the self-check, or is left out with a warning."""

import logging
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from deployments.engine.attention.reference import ReferenceAttention
from deployments.engine.cuda.attempts import try_graph, trying
from deployments.engine.cuda.device import Gpu
from deployments.engine.cuda.executor import GpuExecutor, Replacement
from deployments.engine.cuda.fusion import compiling, fused_functions
from deployments.engine.cuda.graphs import GraphExecutor
from deployments.engine.cuda.waits import NoWaits
from deployments.engine.runner import ModelRunner
from deployments.engine.sampling.sampler import Sampler
from deployments.engine.self_check import PADDING_SLOT, SelfCheck
from deployments.protocol.status import FastPath

logger = logging.getLogger(__name__)


class GpuSetup:
    """First `choose_kernels`, on a small cache. Then, once the real cache is sized for them, `capture_graphs`."""

    def __init__(self, gpu: Gpu, check: SelfCheck, trial: ModelRunner) -> None:
        self.fast_paths: list[FastPath] = ["overlap"]
        self.sampler: type[Sampler] = Sampler
        self._gpu = gpu
        self._check = check
        self._trial = trial
        self._model = trial.architecture.model
        self._executor = GpuExecutor(trial.architecture, trial.cache, ReferenceAttention, fixed_rotary(self._model))
        self._unfused = self._executor

    def choose_kernels(self, vocab_size: int) -> None:
        """Gives the trial runner the fastest executor that is right."""
        if not find_spec("triton"):
            logger.warning("Serving without the GPU's kernels and CUDA graphs: Triton is not installed")
            return
        self._choose_attention()
        with self._trying("the experts' kernels"):
            self._adopt("triton_experts", expert_kernels(self._model))
        with self._trying("the sampler's kernels"):
            from deployments.engine.cuda.sampler import KernelSampler, check_sampler

            check_sampler(vocab_size, self._trial.architecture.device)
            self.sampler = KernelSampler
            self.fast_paths.append("triton_sampler")
        self._unfused = self._executor
        # Over several cards, accelerate wraps each layer's `forward` to move its inputs, and that cannot be replaced.
        if self._gpu.fuses and len(self._trial.architecture.devices) == 1:
            with self._trying("fused layers"), compiling():
                self._adopt("fused_layers", fused_functions(self._model))
        self._trial.executor = self._executor

    def capture_graphs(self, runner: ModelRunner, check: SelfCheck, max_batch: int) -> list[int]:
        """Gives the runner its executor, and returns the sizes that have a graph."""
        self._gpu.begin_graphs(self.fast_paths)
        eager = replace(self._executor, cache=runner.cache)
        runner.executor = serving = replace(eager, may_compile=False)
        graphs = GraphExecutor(eager, check.example_inputs(runner), max_batch, runner.max_pages)
        runner.cache.copy_state(None, PADDING_SLOT)
        with self._trying("CUDA graphs"), compiling():
            if eager.backend is ReferenceAttention:
                raise NotImplementedError("they need the attention kernels")
            if len(runner.architecture.devices) > 1:
                raise NotImplementedError("the model lies on several cards")
            if _experts(self._model) - {each.owner for each in eager.replacements}:
                # During a capture, transformers' own experts copy their weights for every token.
                raise NotImplementedError("they need the experts' kernels")
            with NoWaits():  # it cannot see into fused functions
                replace(self._unfused, cache=runner.cache)(graphs.padding(max_batch))
            for size in reversed(graphs.sizes):  # the smaller graphs then fit in the memory of the largest
                try_graph("a CUDA graph", graphs, size, self._gpu, runner, check)
        graphs.eager = serving
        if graphs.graphs:
            runner.executor = graphs
            self.fast_paths.append("cuda_graphs")
        return sorted(graphs.graphs)

    def _choose_attention(self) -> None:
        with self._trying("the attention kernels"):
            from deployments.engine.attention.flash import FlashAttention
            from deployments.engine.attention.paged import TritonAttention

            if reason := TritonAttention.unsupported(self._trial.spec):
                raise NotImplementedError(reason)
            self._verify("triton_attention", replace(self._executor, backend=TritonAttention))
            if not FlashAttention.unsupported(self._trial.spec):  # it leaves to Triton what it has no form for
                with self._trying("FlashAttention"):
                    self._verify("flash_attention", replace(self._executor, backend=FlashAttention))

    def _adopt(self, path: FastPath, replacements: tuple[Replacement, ...]) -> None:
        if replacements:
            self._verify(path, replace(self._executor, replacements=self._executor.replacements + replacements))

    def _verify(self, path: FastPath, executor: GpuExecutor) -> None:
        self._check.verify(self._trial, executor)
        self._executor = executor
        self.fast_paths.append(path)

    def _trying(self, description: str) -> AbstractContextManager[None]:
        return trying(description, self._trial.architecture.devices)


def _experts(model: Any) -> set[torch.nn.Module]:
    """The modules that follow transformers' interface for a mixture's experts."""
    return {each for each in model.modules() if hasattr(each, "is_concatenated")}


def expert_kernels(model: Any) -> tuple[Replacement, ...]:
    from deployments.engine.cuda.experts import is_supported, run_experts

    return tuple(
        Replacement(each, "forward", partial(run_experts, each)) for each in filter(is_supported, model.modules())
    )


def fixed_rotary(model: Any) -> tuple[Replacement, ...]:
    """Dynamic rotary embeddings wait for the largest position, to see if it is beyond the context. None ever is."""
    dynamic = (each for each in model.modules() if getattr(each, "rope_type", None) == "dynamic")
    return tuple(Replacement(each, "rope_type", "default") for each in dynamic)
