"""A whole step as one native function, which spares a small model most of its time per token."""

import inspect
import json
import pickle
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

import deployments
from deployments.engine import step_inputs
from deployments.engine.architecture import Architecture
from deployments.engine.attention import native
from deployments.engine.cpu import embedding, kernels, linear, lora, packing, quantized
from deployments.engine.cpu.builds import Builder, compiler
from deployments.engine.lora import adapter, backend
from deployments.engine.parallel import collectives
from deployments.engine.parallel import layers as parallel_layers
from deployments.engine.runner import ModelRunner
from deployments.engine.self_check import SelfCheck
from deployments.loading.lora import layers as lora_layers
from deployments.loading.lora import mixtures
from deployments.loading.quantized import codes
from deployments.loading.quantized import layers as quantized_layers
from deployments.loading.sharding.cuts import Shard
from deployments.loading.sharding.plan import plan_shard
from deployments.loading.sharding.weights import sharding_of

Layout = dict[Any, tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]  # each tensor's shape, strides and dtype
_PACKAGE = Path(deployments.__file__).parent
_TRACER = Path(__file__).with_name("tracing.py")


@dataclass(frozen=True)
class StepSignature:
    """All that the compiler needs. It holds no weight, so fine-tunes of one model share the result."""

    architecture: type[Architecture]
    model: Any  # its class
    config: Any
    inputs: Layout
    weights: Layout
    cache: list[Layout]  # for each field of KVCache
    forms: dict[str, quantized.QuantizedForm]  # by the layer's name
    shard: Shard | None  # ranks whose weights have the same shapes share the result too

    @classmethod
    def of(cls, runner: ModelRunner, check: SelfCheck) -> "StepSignature":
        model = runner.architecture.model
        inputs = _layout(_tensors(check.example_inputs(runner)))
        # Of one page or slot, since the size of the cache does not matter.
        cache = [_layout({layer: tensor[:1] for layer, tensor in part.items()}) for part in runner.cache]
        weights, forms = _layout(packing.named_tensors(model)), quantized.quantized_forms(model)
        shard = sharding.plan.shard if (sharding := sharding_of(model)) else None
        return cls(type(runner.architecture), type(model), model.config, inputs, weights, cache, forms, shard)

    def cache_key(self) -> bytes:
        """Besides the signature, it holds all our code that shapes the compiled step."""
        config = {key: value for key, value in self.config.to_dict().items() if key != "_name_or_path"}
        fields = vars(self) | {"config": config, "shard": self.shard and self.shard.size}
        described = json.dumps([transformers.__version__, fields], default=str, sort_keys=True)
        traced: list[Any] = [*self.architecture.__mro__[:-1], step_inputs, native, kernels, linear, packing]
        traced += [embedding, lora, adapter, backend, lora_layers, mixtures, quantized, quantized_layers, codes]
        traced += [collectives, parallel_layers, plan_shard, sharding_of] if self.shard else []
        traced += dict.fromkeys(type(form.rounding) for form in self.forms.values() if form.rounding is not None)
        sources = [*(Path(inspect.getfile(each)) for each in traced), kernels.OPERATORS, _TRACER]
        return described.encode() + b"".join(source.read_bytes() for source in sources)


def build_step(builder: Builder, signature: StepSignature, library: Path) -> Path:
    def build(target: Path) -> None:
        plan = target.with_name("signature.pickle")
        plan.write_bytes(pickle.dumps(signature))
        environment = {
            "CXX": compiler(),
            "PYTHONPATH": ":".join([str(_PACKAGE.parent), *sys.path]),
            "TORCHINDUCTOR_CACHE_DIR": str(target.parent),
            "CUDA_VISIBLE_DEVICES": "",
        }
        command = [sys.executable, "-m", "deployments.engine.cpu.tracing", str(plan), str(library), str(target)]
        builder.run(command, environment, nice=True)

    return builder.cached("step.pt2", signature.cache_key(), build)


class CompiledExecutor:
    """Supports float32 models whose layers are packed, and whose code does not branch on a tensor's values."""

    backend = native.NativeAttention

    def __init__(self, package: Path, runner: ModelRunner) -> None:
        cache = [tensor for part in runner.cache for tensor in part.values()]
        fixed = [*packing.named_tensors(runner.architecture.model).values(), *cache, runner.architecture.adapters.table]
        self._run = torch.classes.modelyard.CompiledStep(str(package), fixed).run

    def __call__(self, inputs: step_inputs.StepInputs) -> torch.Tensor:
        return self._run(list(_tensors(inputs).values()), inputs.num_tokens)


def _tensors(inputs: step_inputs.StepInputs) -> dict[str, torch.Tensor]:
    """The step always takes adapters, so that a release can add the first without another compilation."""
    if inputs.adapters is None:
        inputs = replace(inputs, adapters=torch.zeros(inputs.num_tokens, dtype=torch.int32))
    return inputs.tensors()


def _layout(tensors: dict[Any, torch.Tensor]) -> Layout:
    return {name: (tuple(tensor.shape), tensor.stride(), tensor.dtype) for name, tensor in tensors.items()}
