"""Brings in the kernels and then the compiled step, while the replica serves."""

import ctypes
import time
from collections import deque
from contextlib import suppress

from deployments.engine.attention.native import NativeAttention
from deployments.engine.cpu.builds import Builder
from deployments.engine.cpu.compiled import Blueprint, CompiledStep, build_step
from deployments.engine.cpu.kernels import build_kernels, load_kernels
from deployments.engine.cpu.linear import pack
from deployments.engine.runner import Runner
from deployments.engine.tuner import Tuner
from deployments.loading.quantization import linear_names

_PACKING_SECONDS = 0.1  # between two steps


def tune_for_cpu(tuner: Tuner) -> bool:
    runner, builder = tuner.runner, Builder(tuner.stopped)
    kernels = build_kernels(builder)
    load_kernels(kernels)
    names = deque(tuner.between_steps(lambda: linear_names(runner.model, runner.unpacked_modules())))
    while names:
        tuner.between_steps(lambda: _pack_some(runner, names))
    with suppress(OSError, AttributeError):  # glibc would keep what the old weights took
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    if runner.latent or not tuner.adopt("the attention kernel", attention=NativeAttention) or not runner.traceable:
        return False
    package = build_step(builder, tuner.between_steps(lambda: Blueprint.of(runner)), kernels)
    return tuner.adopt("the compiled step", execute=CompiledStep(package, runner))


def _pack_some(runner: Runner, names: deque[str]) -> None:
    deadline = time.monotonic() + _PACKING_SECONDS
    while names and time.monotonic() < deadline:
        name = names.popleft()
        runner.model.set_submodule(name, pack(runner.model.get_submodule(name)))
