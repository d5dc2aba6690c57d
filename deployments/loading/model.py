"""Builds a model from its checkpoint. Loading fails if any weight is missing from the files."""

import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from deployments.config import ModelSettings
from deployments.loading.checkpoint import Checkpoint, fetch_checkpoint
from deployments.loading.configs import ENCODER_ONLY_TYPES, is_native, load_config
from deployments.loading.failures import explaining
from deployments.loading.files import INDEX, indexed_shards, is_gguf, read_json
from deployments.loading.gguf.model import load_gguf
from deployments.loading.gpu_memory import card_bytes, weights_bytes
from deployments.loading.hub_kernels import avoid_hub_kernels
from deployments.loading.listing import check_shards
from deployments.loading.merging import changed_layers, merge_adapter
from deployments.loading.quantized.base import Quantizer, using
from deployments.loading.quantized.layers import quantize
from deployments.loading.quantized.methods import quantizer_for
from deployments.loading.quantized.stored import check_codes_were_read
from deployments.loading.sharding.cuts import Shard
from deployments.loading.sharding.weights import finish_shard, reading_only
from deployments.loading.weights import embedding_rows, name_some
from deployments.protocol.errors import LoadFailed

logger = logging.getLogger(__name__)

# The default for T5, which has relative positions and so no limit of its own. Its encoder's time grows quadratically
# with the length, and under `generate` so does its memory.
_T5_CONTEXT = 2048
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "seq_length")


def load_model(
    settings: ModelSettings,
    device: str,
    gpu_share: float = 1.0,
    checkpoint: Checkpoint | None = None,
    shard: Shard | None = None,
) -> Any:
    """With a `shard`, the checkpoint must have passed `check_shardable`."""
    code, on_gpu = settings.trust_remote_code, device != "cpu"
    checkpoint = checkpoint or fetch_checkpoint(settings, device)
    folder, adapter = checkpoint.folder, checkpoint.adapter
    config = load_config(folder, code)
    auto_class = _auto_class(settings, config)
    options = {"dtype": _dtype(settings, config, device), **_placement(device, gpu_share)}
    if is_gguf(folder):
        with explaining("the GGUF file"):
            model, report = load_gguf(folder, config, auto_class, packed=not on_gpu and not adapter, **options)
        _check(model, report)
    else:
        with explaining("the weights"):
            quantizer = quantizer_for(folder, settings, on_gpu, merging=bool(adapter))
            if quantizer and adapter:
                quantizer.is_adapted = changed_layers(adapter)
            with reading_only(shard) if shard else nullcontext():
                model = _load_weights(folder, config, auto_class, quantizer, code, options)
            if shard:
                finish_shard(model)
    if adapter:
        model = merge_adapter(model, adapter)
        if read_json(adapter / "generation_config.json"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(adapter)
    if settings.quantize:
        quantize(model)  # what could not be quantized as it loaded, such as the layers that the adapter changed
    return model.eval().requires_grad_(False)


def _auto_class(settings: ModelSettings, config: Any) -> Any:
    """Of an encoder-decoder such as T5, an embedding model is the encoder alone."""
    if settings.traits.interface == "embed" and config.model_type in ENCODER_ONLY_TYPES:
        return transformers.AutoModelForTextEncoding
    return getattr(transformers, str(settings.traits.auto_class))


def _load_weights(
    folder: Path, config: Any, auto_class: Any, quantizer: Quantizer | None, code: bool, options: dict[str, Any]
) -> Any:
    dequantized = None if code else avoid_hub_kernels(config)
    if quantizer:  # it reads the weights itself, whichever method config.json names
        dequantized = None
    if dequantized:
        logger.warning("Dequantizing the %s weights: their Hub kernels would need `trust_remote_code`", dequantized)
    with _indexed(folder) as (readable, shards), using(quantizer, config) as chosen:
        text_config = config.get_text_config(decoder=True)
        if (rows := embedding_rows(shards)) and rows != getattr(text_config, "vocab_size", rows):
            logger.warning("config.json states %d tokens, but the weights have %d", text_config.vocab_size, rows)
            text_config.vocab_size = rows
        model, report = auto_class.from_pretrained(
            readable,
            config=config,
            trust_remote_code=code and not is_native(folder),
            use_kernels=False,  # or it swaps ordinary layers for Hub kernels
            ignore_mismatched_sizes=True,  # to have them in the report
            output_loading_info=True,
            **options,
            **chosen,
        )
    check_codes_were_read(folder, report["unexpected_keys"], report["missing_keys"])
    _check(model, report)
    if quantizer:
        quantizer.finish(model)
    if dequantized:
        logger.warning(
            "Dequantized to %s, the weights take %.2f GiB", model.dtype, model.get_memory_footprint() / 2**30
        )
    return model


def context_length(model: Any, wanted: int | None) -> int:
    config = model.config.get_text_config(decoder=True)
    own = next((length for key in _CONTEXT_KEYS if (length := getattr(config, key, None))), None)
    if own and wanted and wanted > own:
        raise LoadFailed(f"max_context is {wanted}, but the model has positions for {own} tokens")
    return wanted or own or _T5_CONTEXT


def _dtype(settings: ModelSettings, config: Any, device: str) -> torch.dtype:
    overflows = "t5" in config.model_type
    if settings.dtype == "float16" and overflows:
        raise LoadFailed("T5 overflows in float16; set `dtype` to bfloat16 or float32")
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if device == "cpu":
        return torch.float32
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32 if overflows else torch.float16


def _placement(device: str, gpu_share: float) -> dict[str, Any]:
    """Ray makes only a replica's own GPUs visible to it. With several, accelerate spreads the layers evenly."""
    if device == "cpu":
        return {}
    cards = range(torch.cuda.device_count() if gpu_share > 1 else 1)
    for card in cards:
        total = torch.cuda.get_device_properties(card).total_memory
        torch.cuda.set_per_process_memory_fraction(card_bytes(card, gpu_share) / total, card)
    if len(cards) == 1:
        return {"device_map": {"": 0}}
    return {"device_map": "balanced", "max_memory": {card: weights_bytes(card, gpu_share) for card in cards}}


@contextmanager
def _indexed(folder: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Yields a folder that transformers can read, and its safetensors files.

    For shards without an index, this is a temporary folder with links to the files and a generated index.
    """
    check_shards(folder, {file.name for file in folder.iterdir() if file.is_file()})
    if (whole := folder / "model.safetensors").is_file():
        yield folder, [whole]
    elif names := indexed_shards(folder):
        yield folder, [folder / name for name in names]
    elif shards := sorted(folder.glob("*.safetensors")):
        weight_map: dict[str, str] = {}
        for shard in shards:
            with safe_open(shard, "pt") as tensors:
                weight_map |= dict.fromkeys(tensors.keys(), shard.name)
        with tempfile.TemporaryDirectory() as name:
            for file in folder.iterdir():
                Path(name, file.name).symlink_to(file)
            Path(name, INDEX).unlink(missing_ok=True)
            Path(name, INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
            yield Path(name), shards
    else:
        yield folder, []


def _check(model: Any, report: dict[str, Any]) -> None:
    # A model with a head has it under a prefix. In one without, nothing that we read comes from BERT's pooler.
    if missing := [name for name in report["missing_keys"] if not name.startswith("pooler.")]:
        raise LoadFailed(f"the checkpoint lacks the weights {name_some(missing)}")
    if misshapen := report["mismatched_keys"]:
        described = [f"{name} is {list(found)}, not {list(wanted)}" for name, found, wanted in misshapen]
        raise LoadFailed(f"weights do not have the shapes that config.json implies: {name_some(described)}")
    if {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()):
        raise LoadFailed("the weights do not fit on the replica's GPUs; raise `gpus`")
    if unused := report["unexpected_keys"]:
        logger.warning("The model has no use for the weights %s", name_some(unused))
