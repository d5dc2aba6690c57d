"""A checkpoint's configuration, and the family that it implies."""

from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.auto import modeling_auto

from deployments.families import FAMILIES, Family
from deployments.families.handler import HandlerModel
from deployments.loading.failures import explaining, label
from deployments.loading.files import adapter_base, descriptions, read_json
from deployments.protocol.errors import LoadFailed


def find_family(source: str, revision: str | None = None, trust_remote_code: bool = False) -> type[Family]:
    """A repository that no family of ours can load is still served if it brings a handler."""
    folder = descriptions(source, revision, code=True)
    try:
        return family_of(base_folder(folder, trust_remote_code), source)
    except LoadFailed:
        if (folder / "handler.py").is_file() or (folder / "pipeline.py").is_file():
            return HandlerModel
        raise


def family_of(folder: Path, source: str) -> type[Family]:
    if not (config := read_json(folder / "config.json")):
        raise LoadFailed(f"'{label(source)}' has no config.json")
    model_type = config.get("model_type")
    # BERT and similar models have a causal class too, but their checkpoints were not trained to generate.
    heads = ("ForMaskedLM", "Classification", "ForQuestionAnswering")
    if not any(name.endswith(heads) for name in config.get("architectures") or ()):
        # Vision comes first: several of its types would also load as causal models, without their image encoder.
        for family in sorted(FAMILIES.values(), key=lambda family: not family.reads_media):
            if not family.auto_mapping or (family.encoder_decoder and config.get("is_encoder_decoder") is False):
                continue
            native = getattr(modeling_auto, family.auto_mapping)
            if model_type in native or family.auto_class in config.get("auto_map", ()):
                return family
    raise LoadFailed(
        f"'{label(source)}' ({model_type}) does not generate text; serve it with `family: handler` and a handler.py"
    )


def base_folder(folder: Path, code: bool) -> Path:
    """The folder that describes the architecture: for an adapter, that of its base model."""
    base = adapter_base(folder)
    return descriptions(*base, code) if base else folder


def is_native(folder: Path) -> bool:
    """Whether transformers has its own class for the model.

    That class is preferred to remote code, which is often written for an older release.
    """
    return read_json(folder / "config.json").get("model_type") in CONFIG_MAPPING


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    remote = not is_native(folder)
    if remote and not trust_remote_code and "auto_map" in read_json(folder / "config.json"):
        raise LoadFailed("this model brings its own code; read it, then set `trust_remote_code: true`")
    with explaining("config.json"):
        return AutoConfig.from_pretrained(folder, trust_remote_code=remote and trust_remote_code)
