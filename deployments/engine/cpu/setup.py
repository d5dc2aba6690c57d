"""Brings in the kernels and then the compiled step: from the cache before the replica serves, or else meanwhile."""

import time
from collections import deque
from pathlib import Path

import torch

from deployments.engine.attention.native import NativeAttention
from deployments.engine.cpu.builds import Builder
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
        if not tuner.adopt_backend("cpu_kernels", NativeAttention, NativeLora):
            return False
        package = build_step(builder, tuner.between_steps(lambda: StepSignature.of(runner, tuner.check)), kernels)
        return tuner.adopt("compiled_step", "the compiled step", CompiledExecutor(package, runner))
    finally:
        if unsaved:
            _save_weights(tuner, unsaved, builder, kernels)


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
