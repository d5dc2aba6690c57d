"""The compiler's process: traces the model's own code, without its weights, and has AOTInductor compile the step.

python -m deployments.engine.cpu.tracing SIGNATURE KERNELS TARGET
"""

import gc
import pickle
import sys
from pathlib import Path
from typing import Any

import torch
from torch._inductor.lowering import make_fallback
from torch.export import Dim

from deployments.engine.attention.native import NativeAttention
from deployments.engine.cpu.compiled import Layout, StepSignature
from deployments.engine.cpu.kernels import describe_kernels, load_kernels
from deployments.engine.cpu.lora import NativeLora
from deployments.engine.cpu.packing import pack_module, packable_names
from deployments.engine.encoder_cache import EncoderCache
from deployments.engine.kv_cache.storage import KVCache
from deployments.engine.parallel.layers import add_collectives
from deployments.engine.step_inputs import TOKEN_AXES, StepInputs
from deployments.loading.sharding.weights import narrow

_EXAMPLE_SIZE = 16
_OPTIONS = {
    "compile_threads": 1,
    "cpp.threads": 2,  # with the next: as many as the replica has
    "cpp.dynamic_threads": True,
    "cpp.vec_isa_ok": True,  # spares a trial compilation for each instruction set; the result is checked anyway
    "size_asserts": False,
    "aot_inductor.precompile_headers": False,
    "aot_inductor.enable_line_tables": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
}


class _Step(torch.nn.Module):
    def __init__(self, signature: StepSignature) -> None:
        super().__init__()
        with torch.device("meta"):
            self.model = signature.model._from_config(signature.config, dtype=torch.float32).eval()
        if signature.shard:
            narrow(self.model, signature.shard)
        self.architecture = signature.architecture(self.model, EncoderCache())
        if signature.shard:
            add_collectives(self.architecture)
        for name, form in signature.forms.items():
            self.model.set_submodule(name, form.build())
        for name in packable_names(self.model):
            pack_module(self.model, name)
        self.adapters = self.architecture.adapters

    def forward(self, tensors: dict[str, Any], cache: KVCache, adapter_table: torch.Tensor) -> torch.Tensor:
        inputs, self.adapters.table = StepInputs(**tensors), adapter_table
        with NativeLora(self.architecture, inputs).applied():
            return self.architecture.forward(inputs, NativeAttention(cache, inputs))


class _Function(torch.nn.Module):
    """Takes the weights as arguments, so that the compiled file holds none."""

    def __init__(self, signature: StepSignature) -> None:
        super().__init__()
        self.hidden = [_Step(signature)]  # in a list, or export would take its parameters for its own

    def forward(self, tensors: dict, weights: dict, cache: list[dict], adapter_table: torch.Tensor) -> torch.Tensor:
        named = {f"model.{name}": weight for name, weight in weights.items()}
        arguments = tensors, KVCache(*cache), adapter_table
        return torch.func.functional_call(self.hidden[0], named, arguments, tie_weights=False)


def compile_step(signature: StepSignature, target: str) -> None:
    tensors, varying = {}, {}
    for name, (shape, _, dtype) in signature.inputs.items():
        # Of the tensors that have no row for each token, every axis varies.
        axes = [TOKEN_AXES[name] % len(shape)] if name in TOKEN_AXES else range(len(shape))
        tensors[name] = torch.zeros([_EXAMPLE_SIZE if axis in axes else n for axis, n in enumerate(shape)], dtype=dtype)
        varying[name] = dict.fromkeys(axes, Dim.DYNAMIC)
    weights = _empty(signature.weights)
    cache = [_empty(layout, first=_EXAMPLE_SIZE) for layout in signature.cache]
    pages = [{layer: {0: Dim.DYNAMIC} for layer in part} for part in cache]
    function = _Function(signature)
    adapter_table = torch.empty_like(function.hidden[0].adapters.table, device="cpu")
    program = torch.export.export(
        function,
        (tensors, weights, cache, adapter_table),
        dynamic_shapes=(varying, dict.fromkeys(weights), pages, None),
    )
    if any(bounds.lower > 2 or bounds.upper < 2**31 for bounds in program.range_constraints.values()):
        raise ValueError("the model's code depends on the size of the step")
    for operator in (torch.ops.aten.cos.default, torch.ops.aten.sin.default):
        make_fallback(operator, warn=False)  # or the rotary embedding's would be computed anew for each layer and head
    torch._inductor.aoti_compile_and_package(program, package_path=target, inductor_configs=dict(_OPTIONS))


def _empty(layout: Layout, first: int | None = None) -> dict[str, torch.Tensor]:
    """Never written to, so they take no memory."""
    return {
        name: torch.empty_strided((first, *shape[1:]) if first else shape, strides, dtype=dtype)
        for name, (shape, strides, dtype) in layout.items()
    }


if __name__ == "__main__":
    gc.freeze()
    gc.set_threshold(100_000)  # tracing makes millions of objects, and this process ends soon
    plan, kernels, package = sys.argv[1:]
    load_kernels(Path(kernels))
    describe_kernels()
    with torch.no_grad():
        compile_step(pickle.loads(Path(plan).read_bytes()), package)
