"""Reads a PEFT LoRA adapter as updates of the layers of a base that it shares with others. It does not need PEFT."""

import logging
import math
import re
from collections.abc import Collection
from pathlib import Path

import torch

from deployments.loading.failures import explaining
from deployments.loading.lora.base import LoraBase
from deployments.loading.lora.config import LoraConfig, needs_own_entry, read_lora_config
from deployments.loading.lora.copies import check_copy
from deployments.loading.lora.experts import read_experts
from deployments.loading.lora.files import CONFIG, fetch_adapter
from deployments.loading.lora.layers import LayerRef, LoraUpdate, features_of
from deployments.loading.lora.origin import base_label, check_origin
from deployments.loading.lora.tensors import Contents, Pair, check_contents, dtype_of, opened, read_finite
from deployments.loading.lora.text import AdapterText, read_text
from deployments.loading.weights import name_some
from deployments.protocol.errors import LoadFailed

__all__ = ["AdapterText", "LoraBase", "fetch_adapter", "lora_bytes", "read_adapter_text", "read_lora"]

logger = logging.getLogger(__name__)


def lora_bytes(folder: Path) -> int:
    """What the adapter's matrices take, told without reading them."""
    read_lora_config(folder)
    with opened(folder) as contents:
        pairs = contents.all_pairs.values()
        return sum(math.prod(each.shape) * dtype_of(pair).itemsize for pair in pairs for each in pair.values())


def read_adapter_text(folder: Path, base: LoraBase) -> AdapterText:
    """Also refuses an adapter that expects its images to be prepared in another way than its model does."""
    if base.settings.traits.reads_media and any(folder.glob("*processor_config.json")):
        with explaining("the adapter's processor"):
            base.processor.check(folder)
    with explaining("the adapter's tokenizer files"):
        return read_text(folder, base.text)


def read_lora(folder: Path, base: LoraBase) -> dict[LayerRef, LoraUpdate]:
    """The tensors are on the CPU, in the file's dtype, and independent of the file."""
    if base.unusable:
        raise needs_own_entry(f"adapters cannot share this model ({base.unusable})")
    config = read_lora_config(folder)
    trained_on = config.base_model_name_or_path
    known_origin = check_origin(trained_on, base.settings.source)
    with opened(folder) as contents:
        check_contents(contents, config)
        owners = {each.name: re.sub(r"(\.base_layer)?\.\w+$", "", each.name) for each in contents.others}
        names = base.names_for([*contents.pairs, *contents.experts, *owners.values()])
        _check_targets(contents, config, names, base)
        for copy in contents.others:
            check_copy(copy, base.layers.get(names[owners[copy.name]]), base)
        layers = {saved: base.layers[names[saved]] for saved in contents.pairs}
        for saved, ref in layers.items():
            _check_fit(saved, contents, ref)
        # All are allocated before any is read, or the temporary tensors would leave holes between them.
        updates = {ref: _empty_update(saved, contents.pairs[saved], config, ref, base) for saved, ref in layers.items()}
        for saved, ref in layers.items():
            _fill(updates[ref], saved, contents.pairs[saved])
        for saved, pairs in contents.experts.items():
            updates |= read_experts(saved, pairs, base.experts.get(names[saved], {}), config)
    if not known_origin:
        logger.warning(
            "The adapter '%s' names %s as its base. Its shapes fit '%s', but it is not certain that this is that model",
            base_label(str(folder)),
            f"'{base_label(trained_on)}'" if trained_on else "no model",
            base_label(base.settings.source),
        )
    return updates


def _check_targets(contents: Contents, config: LoraConfig, names: dict[str, str], base: LoraBase) -> None:
    """The file must update the layers that its config names, no more and no fewer."""
    if absent := [saved for saved in contents.pairs if names[saved] not in base.kinds]:
        raise LoadFailed(f"the base has no layer {name_some(absent, 3)}; was the adapter trained on another model?")
    for saved in contents.pairs:
        if names[saved] not in base.layers or (config.is_bare(saved) and names[saved] not in base.routers):
            kind = base.kinds[names[saved]]
            raise needs_own_entry(f"an adapter that updates {saved} (a {kind}) cannot share a base")
    tables = {name for name, ref in base.layers.items() if isinstance(ref.layer, torch.nn.Embedding)}
    tied = {*tables, base.output_layer} if config.ensure_weight_tying else set()  # PEFT adds these to the targets
    if stray := [saved for saved in contents.pairs if config.targets(saved) is False and names[saved] not in tied]:
        raise LoadFailed(f"the adapter has weights for {name_some(stray, 3)}, which its {CONFIG} does not target")
    missing = [name for name in _as_saved(names, base.layers.keys() - base.routers) if config.targets(name)]
    missing += filter(config.is_bare, _as_saved(names, base.routers))
    parameters = [f"{experts}.{name}" for experts, layers in base.experts.items() for name in layers]
    missing += [name.rpartition(".")[0] for name in filter(config.targets_parameter, _as_saved(names, parameters))]
    if missing := sorted(set(missing) - contents.pairs.keys() - contents.experts.keys()):
        raise LoadFailed(f"the adapter lacks the weights for {name_some(missing, 3)}, which its {CONFIG} targets")


def _as_saved(names: dict[str, str], layers: Collection[str]) -> set[str]:
    """Some of the base's layers under the adapter's names. If those differ, only the layers beside one that it has."""
    if all(saved == name for saved, name in names.items()):
        return set(layers)
    stacks = {_stack(name): _stack(saved) for saved, name in names.items()}
    return {stacks[stack] + name.removeprefix(stack) for name in layers if (stack := _stack(name)) in stacks}


def _stack(name: str) -> str:
    return re.split(r"\.\d+\.", name)[0]


def _check_fit(saved: str, contents: Contents, ref: LayerRef) -> None:
    pair, layer = contents.pairs[saved], ref.layer
    found, wanted = (pair["A"].shape[1], pair["B"].shape[0]), features_of(layer)
    if found != wanted or (saved in contents.embeddings) != isinstance(layer, torch.nn.Embedding):
        raise LoadFailed(
            f"the adapter's {saved} maps {found[0]} features to {found[1]}, but the base's maps {wanted[0]} to "
            f"{wanted[1]}; was the adapter trained on another model?"
        )


def _empty_update(saved: str, pair: Pair, config: LoraConfig, ref: LayerRef, base: LoraBase) -> LoraUpdate:
    down, up = (torch.empty(shape, dtype=dtype_of(pair)) for shape in (pair["A"].shape, pair["B"].shape[::-1]))
    return LoraUpdate(down, up, config.scale(saved) * _embed_scale(ref, base))


def _fill(update: LoraUpdate, saved: str, pair: Pair) -> None:
    update.down.copy_(read_finite(saved, pair["A"]))
    update.up.copy_(read_finite(saved, pair["B"]).T)


def _embed_scale(ref: LayerRef, base: LoraBase) -> float:
    """Gemma's embeddings are multiplied by a constant, and PEFT multiplies their update by it too."""
    scale = getattr(ref.layer, "embed_scale", 1) if isinstance(ref.layer, torch.nn.Embedding) else 1
    if getattr(scale, "is_meta", False):
        return float(base.weight_of(ref, "embed_scale")) if base.weight_of else 1
    return float(scale)
