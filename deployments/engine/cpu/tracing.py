"""The compiler's process: traces the model's own code, without its weights, and has AOTInductor compile the step.

python -m deployments.engine.cpu.tracing BLUEPRINT KERNELS TARGET
"""

import pickle
import sys
from pathlib import Path

import torch
from torch.export import Dim

from deployments.engine.attention.native import NativeAttention
from deployments.engine.cpu.compiled import Blueprint, Layout
from deployments.engine.cpu.kernels import describe_kernels, load_kernels
from deployments.engine.cpu.linear import PackedLinear
from deployments.engine.encoder_cache import EncoderCache
from deployments.engine.kv_cache.storage import KVCache
from deployments.engine.step import Step

_TOKEN_AXES = {"tokens": 1, "embeddings": 1, "positions": -1}  # of a step's other tensors, every axis varies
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
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        with torch.device("meta"):
            self.model = blueprint.model._from_config(blueprint.config, dtype=torch.float32).eval()
        self.runner = blueprint.runner(self.model, EncoderCache())
        self.runner.device = torch.device("cpu")
        for name, shape in blueprint.packed.items():
            parts = [_meta(blueprint.weights, f"{name}.{part}") for part in ("stored", "scales", "bias")]
            self.model.set_submodule(name, PackedLinear(*parts, torch.empty(()).expand(shape)))  # type: ignore[arg-type, call-arg]

    def forward(self, tensors: dict[str, torch.Tensor], pool: KVCache) -> torch.Tensor:
        step = Step(tensors)
        return self.runner.run_model(step, NativeAttention(pool, step))


class _Function(torch.nn.Module):
    """Takes the weights as arguments, so that the compiled file holds none."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.hidden = [_Step(blueprint)]  # in a list, or export would take its parameters for its own

    def forward(self, tensors: dict, weights: dict, keys: dict, values: dict) -> torch.Tensor:
        named = {f"model.{name}": weight for name, weight in weights.items()}
        return torch.func.functional_call(self.hidden[0], named, (tensors, KVCache(keys, values)), tie_weights=False)


def compile_step(blueprint: Blueprint, target: str) -> None:
    tensors, varying = {}, {}
    for name, (shape, _, dtype) in blueprint.step.items():
        axes = [_TOKEN_AXES[name] % len(shape)] if name in _TOKEN_AXES else range(len(shape))
        tensors[name] = torch.zeros([_EXAMPLE_SIZE if axis in axes else n for axis, n in enumerate(shape)], dtype=dtype)
        varying[name] = dict.fromkeys(axes, Dim.DYNAMIC)
    weights = _empty(blueprint.weights)
    keys, values = (_empty(layout, first=_EXAMPLE_SIZE) for layout in (blueprint.keys, blueprint.values))
    pages = {layer: {0: Dim.DYNAMIC} for layer in keys}
    program = torch.export.export(
        _Function(blueprint),
        (tensors, weights, keys, values),
        dynamic_shapes=(varying, dict.fromkeys(weights), pages, pages),
    )
    if any(bounds.lower > 2 or bounds.upper < 2**31 for bounds in program.range_constraints.values()):
        raise ValueError("the model's code depends on the size of the step")
    torch._inductor.aoti_compile_and_package(program, package_path=target, inductor_configs=dict(_OPTIONS))


def _empty(layout: Layout, first: int | None = None) -> dict[str, torch.Tensor]:
    """Never written to, so they take no memory."""
    return {
        name: torch.empty_strided((first, *shape[1:]) if first else shape, strides, dtype=dtype)
        for name, (shape, strides, dtype) in layout.items()
    }


def _meta(layout: Layout, name: str) -> torch.Tensor | None:
    return torch.empty(layout[name][0], dtype=layout[name][2], device="meta") if name in layout else None


if __name__ == "__main__":
    plan, kernels, package = sys.argv[1:]
    load_kernels(Path(kernels))
    describe_kernels()
    with torch.no_grad():
        compile_step(pickle.loads(Path(plan).read_bytes()), package)
