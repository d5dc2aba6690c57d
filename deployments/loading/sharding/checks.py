"""Finds what keeps a model from running on several ranks, from its config alone."""

from pathlib import Path

from deployments.config import ModelSettings
from deployments.loading.configs import is_native, load_config
from deployments.loading.files import adapter_base, is_gguf
from deployments.loading.quantized.methods import is_quantized
from deployments.loading.sharding.cuts import Shard
from deployments.loading.sharding.plan import plan_shard
from deployments.loading.weightless import weightless_model
from deployments.protocol.errors import LoadFailed


def check_shardable(folder: Path, settings: ModelSettings) -> None:
    if problem := _unsupported(folder):
        raise LoadFailed(f"tensor_parallel does not work with {problem}")
    model = weightless_model(load_config(folder, trust_remote_code=False), settings)
    plan_shard(model, Shard(0, settings.tensor_parallel))


def _unsupported(folder: Path) -> str | None:
    if adapter_base(folder):
        return "an adapter as `source`; make its base the `source`, and list it under `adapters`"
    if is_gguf(folder) or is_quantized(folder):
        kind = "a GGUF file" if is_gguf(folder) else "a quantized checkpoint"
        return f"{kind}; use the model's 16-bit checkpoint, with `quantize: int8` if memory is short"
    if not is_native(folder):
        return "a model that runs its own code"
    return None
