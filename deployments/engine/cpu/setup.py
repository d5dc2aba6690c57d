"""Brings in the kernels and then the compiled step: from the cache before the replica serves, or else meanwhile."""

import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import torch

from deployments.engine.attention.native import NativeAttention
from deployments.engine.cpu.builds import Builder, BuildFailed
from deployments.engine.cpu.compiled import CompiledExecutor, StepSignature, build_step
from deployments.engine.cpu.encoders import tune_encoder
from deployments.engine.cpu.kernels import build_kernels, load_kernels
from deployments.engine.cpu.lora import NativeLora
from deployments.engine.cpu.packing import pack_module, packable_names
from deployments.engine.cpu.weight_cache import CachedWeights
from deployments.engine.sampling.truncation import weighted_quantile
from deployments.engine.tuner import Tuner
from deployments.loading.heap import return_memory

_PACKING_SECONDS = 0.1  # between two steps


def tune_for_cpu(tuner: Tuner, unsaved: CachedWeights | None = None) -> bool:
    runner, builder = tuner.runner, Builder(tuner.stopped, on_miss=tuner.may_serve.set)
    model = runner.architecture.model
    kernels = build_kernels(builder)
    load_kernels(kernels)
    tuner.between_steps(_check_quantile)
    runner.sampler.quantile = torch.ops.modelyard.weighted_quantile.default
    names = deque(tuner.between_steps(lambda: packable_names(model)))
    while names:
        tuner.between_steps(lambda: _pack_some(model, names))
    if unsaved:
        unsaved.record_packed()
    return_memory()  # that the old weights took
    try:
        tuner.between_steps(lambda: tune_encoder(runner.architecture))
    except ArithmeticError as error:
        tuner.warn(f"serving without the encoder's kernels: {error}")
    try:
        return _adopt_step(tuner, builder, kernels)
    finally:
        if unsaved:
            _save_weights(tuner, unsaved, builder, kernels)


def _adopt_step(tuner: Tuner, builder: Builder, kernels: Path) -> bool:
    """A step from the cache is checked alone, since it calls the same kernels as the eager step that it replaces."""
    runner = tuner.runner
    signature = tuner.between_steps(lambda: StepSignature.of(runner, tuner.check))
    with suppress(BuildFailed, RuntimeError):  # it is not cached, or does not load; the attempt below will say so
        cached = CompiledExecutor(build_step(Builder.finding_only(), signature, kernels), runner)
        if tuner.adopt(["cpu_kernels", "compiled_step"], "the cached step", cached):
            return True
    if not tuner.adopt_backend("cpu_kernels", NativeAttention, NativeLora):
        return False
    compiled = CompiledExecutor(build_step(builder, signature, kernels), runner)
    return tuner.adopt(["compiled_step"], "the compiled step", compiled)


def _save_weights(tuner: Tuner, weights: CachedWeights, builder: Builder, kernels: Path) -> None:
    try:
        tuner.between_steps(weights.save(builder, kernels))
    except Exception as error:
        tuner.warn(f"the packed weights are not cached, so the next start reads the checkpoint again: {error}")
    return_memory()


def _pack_some(model: torch.nn.Module, names: deque[str]) -> None:
    deadline = time.monotonic() + _PACKING_SECONDS
    while names and time.monotonic() < deadline:
        pack_module(model, names.popleft())


def _check_quantile() -> None:
    keys = torch.rand(3, 1000, generator=torch.Generator().manual_seed(0))
    arguments = keys, keys, torch.tensor([[0.0], [0.3], [1.0]], dtype=torch.float64)
    if not torch.equal(torch.ops.modelyard.weighted_quantile(*arguments), weighted_quantile(*arguments)):
        raise ArithmeticError("the sampler's kernel does not agree with torch")
