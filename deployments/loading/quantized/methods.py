"""Which quantizer loads a checkpoint, and which extra it needs."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers.integrations.awq import AWQ_SCALES_MAPPINGS
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from deployments.config import ModelSettings
from deployments.loading.files import read_json
from deployments.loading.quantized.base import Quantizer
from deployments.loading.quantized.gptq import Awq, Gptq
from deployments.loading.quantized.int8 import Int8
from deployments.loading.quantized.stored import stored_tensors
from deployments.protocol.errors import LoadFailed

# Each method's extra has the method's name, and brings these modules.
_EXTRAS = {
    "awq": ("gptqmodel",),
    "bitsandbytes": ("bitsandbytes",),
    "compressed-tensors": ("compressed_tensors",),
    "gptq": ("gptqmodel", "optimum"),
}


def check_quantizer(folder: Path, settings: ModelSettings, on_gpu: bool, merging: bool = False) -> None:
    """Refuses what cannot load here. It reads config.json alone, so it can precede the download.

    `merging` says that the source is an adapter, and `folder` its base.
    """
    config = read_json(folder / "config.json")
    if not (stated := _stated(config)):
        return
    method = _method(stated)
    if method not in (*_EXTRAS, *AUTO_QUANTIZER_MAPPING) and not settings.trust_remote_code:
        # transformers would only warn, and then take the codes for weights.
        raise LoadFailed(
            f"its weights are quantized with {method or 'a method that config.json does not name'}, "
            "which transformers cannot load"
        )
    if method not in _EXTRAS:
        return
    if not _is_read_here(config, on_gpu and not merging):
        _check_extra(method)


def _check_extra(method: str) -> None:
    if not all(map(find_spec, _EXTRAS[method])):
        raise LoadFailed(
            f"its weights are quantized with {method}; install the `{method}` extra: pip install '.[{method}]'"
        )


def quantizer_for(folder: Path, settings: ModelSettings, on_gpu: bool, merging: bool) -> Quantizer | None:
    """None leaves the checkpoint to transformers.

    The packages are imported only now, once Hub kernels are guarded: importing bitsandbytes can fetch one.
    """
    config = read_json(folder / "config.json")
    stated = _stated(config)
    beside = {} if stated else _stated_by_auto_gptq(folder)
    if beside and _is_read_here(config | {"quantization_config": beside}, wants_kernels=False):
        return (Gptq if _method(beside) == "gptq" else Awq)(beside, on_gpu)
    if _method(stated) == "fp8" and _is_auto_fp8(folder, stated):
        stated = _as_compressed_tensors(stated)
        _check_extra("compressed-tensors")
    method = _method(stated)
    if settings.quantize and not stated:
        return Int8(on_gpu)
    if method == "bitsandbytes":
        from deployments.loading.quantized.bnb import Bnb4bit, Bnb8bit

        return (Bnb8bit if stated.get("load_in_8bit") else Bnb4bit)(stated, on_gpu)
    if method == "compressed-tensors":
        from deployments.loading.quantized.compressed import CompressedTensors

        return CompressedTensors(stated, stored_tensors(folder), on_gpu)
    if _is_read_here(config, on_gpu and not merging):
        return (Gptq if method == "gptq" else Awq)(stated, on_gpu)
    if method in ("gptq", "awq") and not settings.trust_remote_code:
        os.environ.setdefault("GPTQMODEL_OFFLINE", "1")  # or it downloads CUTLASS to build a kernel on some cards
    return None


def is_quantized(folder: Path) -> bool:
    return bool(_stated(read_json(folder / "config.json")) or _stated_by_auto_gptq(folder))


def _stated(config: dict[str, Any]) -> dict[str, Any]:
    if stated := config.get("quantization_config") or _text_config(config).get("quantization_config"):
        return stated
    older = config.get("compression_config") or {}  # where compressed-tensors put it in 2024
    if older.get("config_groups") and older.get("format") not in ("dense", "fakequant"):
        return older | {"quant_method": "compressed-tensors"}
    return {}


def _stated_by_auto_gptq(folder: Path) -> dict[str, Any]:
    """Early releases wrote only a file of their own, which may also be left over beside dequantized weights."""
    stated = read_json(folder / "quantize_config.json")
    if stated and any(name.endswith(".qweight") for name in stored_tensors(folder)):
        return {"quant_method": "gptq"} | stated
    return {}


def _is_auto_fp8(folder: Path, stated: dict[str, Any]) -> bool:
    """AutoFP8 also calls its method `fp8`, but has one `weight_scale` for a layer, which transformers does not read."""
    tensors = {} if stated.get("weight_block_size") else stored_tensors(folder)
    return any(name.endswith(".weight_scale") for name in tensors)


def _as_compressed_tensors(auto_fp8: dict[str, Any]) -> dict[str, Any]:
    fp8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    inputs = fp8 | {"dynamic": auto_fp8.get("activation_scheme") != "static"}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": fp8, "input_activations": inputs}},
        "ignore": ["lm_head", *(auto_fp8.get("ignored_layers") or ())],
        "kv_cache_scheme": auto_fp8.get("kv_cache_scheme"),
    }


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("text_config") or config


def _method(stated: dict[str, Any]) -> str | None:
    """Early checkpoints of bitsandbytes name none."""
    return "bitsandbytes" if stated.get("load_in_4bit") or stated.get("load_in_8bit") else stated.get("quant_method")


def _is_read_here(config: dict[str, Any], wants_kernels: bool) -> bool:
    """Whether gptq.py reads the checkpoint.

    A GPU gains from gptqmodel's kernels. But its layers cannot hold a mixture's experts, or have an adapter merged in.
    """
    stated = _stated(config)
    if wants_kernels and not any(key.endswith("_experts") and value for key, value in _text_config(config).items()):
        return False
    layout = stated.get("checkpoint_format") or stated.get("format")
    if _method(stated) == "gptq":
        words = stated.get("pack_dtype", "int32") == "int32"
        return words and str(layout or "gptq").lower() in ("gptq", "gptq_v2") and stated.get("bits") in (2, 3, 4, 8)
    if _method(stated) == "awq":
        usual = str(stated.get("version") or layout or "gemm").lower() == "gemm" and stated.get("backend") != "llm-awq"
        # In some older architectures AWQ also scales the activation function's outputs.
        return usual and stated.get("bits", 4) == 4 and config.get("model_type") not in AWQ_SCALES_MAPPINGS
    return False
