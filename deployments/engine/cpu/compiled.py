"""A whole step as one native function, which spares a small model most of its time per token."""

import json
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import deployments
from deployments.engine import self_check
from deployments.engine.cpu.builds import Builder, compiler
from deployments.engine.cpu.linear import PackedLinear
from deployments.engine.runner import Runner
from deployments.engine.sequence import Chunk
from deployments.engine.step import Step

Layout = dict[str, tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]  # each tensor's shape, strides and dtype
_PACKAGE = Path(deployments.__file__).parent
# What shapes the compiled step, besides the runner's own modules.
_TRACED = ("../attention/reference.py", "../attention/native.py", "linear.py", "operators.cpp", "tracing.py")


@dataclass(frozen=True)
class Blueprint:
    """All that the compiler needs. It holds no weight, so fine-tunes of one model share the result."""

    runner: type[Runner]
    model: Any
    config: Any
    packed: dict[str, tuple[int, ...]]  # each PackedLinear's out and in features
    step: Layout
    weights: Layout
    keys: Layout
    values: Layout

    @classmethod
    def of(cls, runner: Runner) -> "Blueprint":
        model = runner.model
        step = runner.step([Chunk(self_check.sample_sequences(runner, runner.pool.page_size)[0], 0, 1)])
        packed = {name: tuple(m.weight.shape) for name, m in model.named_modules() if isinstance(m, PackedLinear)}
        keys, values = (  # of one page, since the size of the pool does not matter
            _layout({layer: pages[:1] for layer, pages in pool.items()})
            for pool in (runner.pool.keys, runner.pool.values)
        )
        weights = _layout(_weights(model))
        return cls(type(runner), type(model), model.config, packed, _layout(step.tensors), weights, keys, values)

    def recipe(self) -> bytes:
        config = {key: value for key, value in self.config.to_dict().items() if key != "_name_or_path"}
        described = json.dumps([transformers.__version__, vars(self) | {"config": config}], default=str, sort_keys=True)
        traced = [sys.modules[each.__module__].__file__ for each in self.runner.__mro__ if each is not object]
        traced += [str(Path(__file__).parent / name) for name in _TRACED]
        return described.encode() + b"".join(Path(str(source)).read_bytes() for source in traced)


def build_step(builder: Builder, blueprint: Blueprint, kernels: Path) -> Path:
    def build(target: Path) -> None:
        plan = target.with_name("blueprint.pickle")
        plan.write_bytes(pickle.dumps(blueprint))
        environment = {
            "CXX": compiler(),
            "PYTHONPATH": ":".join([str(_PACKAGE.parent), *sys.path]),
            "TORCHINDUCTOR_CACHE_DIR": str(target.parent),
            "CUDA_VISIBLE_DEVICES": "",
        }
        command = [sys.executable, "-m", "deployments.engine.cpu.tracing", str(plan), str(kernels), str(target)]
        builder.run(command, environment, idle=True)

    return builder.cached("step.pt2", blueprint.recipe(), build)


class CompiledStep:
    def __init__(self, package: Path, runner: Runner) -> None:
        fixed = [*_weights(runner.model).values(), *runner.pool.keys.values(), *runner.pool.values.values()]
        self._run = torch.classes.modelyard.CompiledStep(str(package), fixed).run

    def __call__(self, step: Step) -> torch.Tensor:
        return self._run(list(step.tensors.values()), step.tensors["positions"].shape[-1])


def _weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


def _layout(tensors: dict[Any, torch.Tensor]) -> Layout:
    return {name: (tuple(tensor.shape), tensor.stride(), tensor.dtype) for name, tensor in tensors.items()}
