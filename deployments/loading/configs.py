"""A checkpoint's configuration, and the family that it implies."""

from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.auto import modeling_auto

from deployments.config import ModelSettings
from deployments.families import FAMILIES, Family
from deployments.families.classifier import ClassifierModel
from deployments.families.embedding import EmbeddingModel
from deployments.families.handler import HandlerModel
from deployments.loading.failures import explaining, label
from deployments.loading.files import MODULES, adapter_base, base_folder, descriptions, is_gguf, read_json
from deployments.loading.listing import HANDLERS, check_not_trainer_output
from deployments.loading.merging import check_mergeable
from deployments.protocol.errors import LoadFailed

_SPEECH_TYPES = {
    *modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES,
    "moshi",
}
ENCODER_ONLY_TYPES = ("t5", "mt5", "umt5")  # the encoder-decoders whose encoder transformers can load alone
_NEEDS_HANDLER = "serve it with `family: handler` and a handler.py"


def find_family(source: str, revision: str | None = None, trust_remote_code: bool = False) -> type[Family]:
    """Guesses the family. A repository that no family of ours suits is still served if it brings a handler."""
    folder = descriptions(source, revision, code=True)
    has_handler = any((folder / name).is_file() for name in HANDLERS)
    try:
        if pooling := _pooling_family(folder):
            return HandlerModel if has_handler else pooling  # only the handler knows what its callers expect
        base = base_folder(folder, trust_remote_code)
        family = family_of(base, source)
        check_mergeable(folder)
        if kind := _other_kind(folder, base, family):
            raise LoadFailed(f"'{label(source)}' is {kind}, not a model that continues a prompt; {_advice(folder)}")
        return family
    except LoadFailed:
        if has_handler:
            return HandlerModel
        raise


def _pooling_family(folder: Path) -> type[Family] | None:
    """The family of a checkpoint that was saved as a classifier or as an embedding model."""
    if _why_not_pooling(folder):
        return None
    if _is_classifier(config := read_json(folder / "config.json")):
        return ClassifierModel
    is_backbone = is_native(folder) and any(
        name.endswith("EncoderModel") or name == modeling_auto.MODEL_MAPPING_NAMES.get(config["model_type"])
        for name in config.get("architectures") or ()
    )
    return EmbeddingModel if is_backbone or (folder / MODULES).is_file() else None


def _is_classifier(config: dict[str, Any]) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())


def is_decoder(config: dict[str, Any]) -> bool:
    """Whether each token sees only those before it."""
    model_type = config.get("model_type")
    if model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return bool(config.get("is_decoder"))
    causal = model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and model_type != "xlnet"
    text_config = config.get("text_config") or config
    bidirectional = text_config.get("is_causal") is False or text_config.get("use_bidirectional_attention") in (
        True,
        "all",
    )
    return causal and not bidirectional


def _why_not_pooling(folder: Path) -> str | None:
    """What a checkpoint is, if neither pooling family can load it."""
    if adapter_base(folder):
        return "an adapter, which must be merged into its base first"
    if is_gguf(folder):
        return "a GGUF file, which is read only for generating text"
    if not (config := read_json(folder / "config.json")):
        return "a folder without config.json"
    model_type = config.get("model_type")
    tables = ("MODEL_FOR_SEQUENCE_CLASSIFICATION", "MODEL_FOR_MASKED_LM", "MODEL_FOR_CAUSAL_LM")
    reads_text = "auto_map" in config or any(
        model_type in getattr(modeling_auto, f"{table}_MAPPING_NAMES") for table in tables
    )
    if not reads_text or model_type in _SPEECH_TYPES:
        return f"not a model of text alone ({model_type})"
    if config.get("attention_type") == "block_sparse":
        return "a BigBird model, which gives up its sparse attention for good after one short text"
    if config.get("is_encoder_decoder") and not _is_classifier(config) and model_type not in ENCODER_ONLY_TYPES:
        return f"an encoder-decoder ({model_type})"
    return None


def _advice(folder: Path) -> str:
    """For a checkpoint that does not generate text."""
    if family := _pooling_family(folder):
        return f"set `family: {family.name}`"
    if not _why_not_pooling(folder):
        return f"{_NEEDS_HANDLER}, or pool its hidden states with `family: embedding`"
    return _NEEDS_HANDLER


def _other_kind(folder: Path, base: Path, family: type[Family]) -> str | None:
    """What a checkpoint is for, if that is not generating text although the family has a class for its type.

    Some of these load all the same, so this decides only a guess, and never overrules a family that was stated.
    """
    config = read_json(base / "config.json")
    model_type = config.get("model_type")
    task = read_json(folder / "adapter_config.json").get("task_type")
    if task not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        return f"an adapter for {task}"
    if (folder / MODULES).is_file():
        return "a sentence-transformers model"
    # transformers lists the language models that listen to audio among the encoder-decoders.
    if model_type in _SPEECH_TYPES or (family.encoder_decoder and any("audio" in key for key in config)):
        return f"a speech or audio model ({model_type})"
    if model_type == "vision-encoder-decoder":
        return "a model that takes only an image"
    masked = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if masked and not family.encoder_decoder and not config.get("is_decoder"):
        return f"an encoder ({model_type})"
    # An adapter that was trained to generate shows that its base can.
    if not task and (saved_as := headless_class(base)):
        return f"a {saved_as} without a language-model head"
    return None


def headless_class(folder: Path) -> str | None:
    """The class that saved the checkpoint, if it is one of transformers' own that cannot generate."""
    if not is_native(folder):
        return None
    for name in read_json(folder / "config.json").get("architectures") or ():
        saved_as: Any = getattr(transformers, name, None)
        if hasattr(saved_as, "can_generate") and not saved_as.can_generate():
            return str(name)
    return None


def check_family(folder: Path, settings: ModelSettings) -> None:
    """`folder` describes the architecture: see `base_folder`."""
    family = family_of(folder, settings.source)
    if settings.traits.reads_media and is_gguf(folder):
        raise LoadFailed(
            f"'{label(settings.source)}' is a GGUF file, from which transformers reads no image encoder: "
            f"set `family: {family.name}` to serve its language model, or serve the original checkpoint"
        )
    if family.name != settings.family:
        raise LoadFailed(
            f"'{label(settings.source)}' is a {family.name} model: set `family: {family.name}`, not {settings.family}"
        )


def check_pooling_family(folder: Path, settings: ModelSettings) -> None:
    """Any text model can be pooled into embeddings, but a classifier needs its head."""
    check_not_trainer_output(folder, settings.source)
    name = label(settings.source)
    if kind := _why_not_pooling(folder):
        raise LoadFailed(f"the {settings.family} family cannot load '{name}', which is {kind}")
    config, classifies = read_json(folder / "config.json"), settings.traits.interface == "classify"
    if _is_classifier(config) and not classifies:
        raise LoadFailed(f"'{name}' is a classifier model: set `family: classifier`, not {settings.family}")
    if classifies and config.get("architectures") and not _is_classifier(config):
        raise LoadFailed(
            f"'{name}' is a {config['architectures'][0]}, with no head that classifies a text; {_advice(folder)}"
        )


def family_of(folder: Path, source: str) -> type[Family]:
    check_not_trainer_output(folder, source)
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
    raise LoadFailed(f"'{label(source)}' ({model_type}) does not generate text; {_advice(folder)}")


def is_native(folder: Path) -> bool:
    """Whether transformers has its own class for the model.

    That class is preferred to remote code, which is often written for an older release.
    """
    return read_json(folder / "config.json").get("model_type") in CONFIG_MAPPING


def check_trust(folder: Path, trust_remote_code: bool) -> None:
    if not trust_remote_code and not is_native(folder) and "auto_map" in read_json(folder / "config.json"):
        raise LoadFailed("this model brings its own code; read it, then set `trust_remote_code: true`")


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    check_trust(folder, trust_remote_code)
    with explaining("config.json"):
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code and not is_native(folder))
