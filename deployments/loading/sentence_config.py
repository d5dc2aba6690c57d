"""Reads the files that sentence-transformers saves beside a model: pooling, dense layers, prompts and length limit.

Whatever would change the result and is not understood here stops the loading.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast, get_args

from deployments.loading.configs import is_decoder
from deployments.loading.files import MODULES, read_json, read_modules
from deployments.protocol.errors import LoadFailed

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
# Older files have a flag for each mode. The vectors of several modes are joined in this order.
_MODE_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_LAYERS = ("Dense", "LayerNorm", "Normalize", "Dropout")  # what may follow the pooling
_ARGUMENTS = ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs")
_HARMLESS_ARGUMENTS = {"trust_remote_code", "padding_side", "attn_implementation", "use_cache"}


@dataclass(frozen=True)
class Module:
    kind: str  # the name of its class in sentence-transformers
    folder: Path

    @property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")


@dataclass(frozen=True)
class SentenceConfig:
    max_length: int | None = None
    lower_case: bool = False
    uses_chat_template: bool | None = False  # None: if the tokenizer has one
    template_arguments: dict[str, Any] = field(default_factory=dict)
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pooling: tuple[PoolingMode, ...] = ()
    pools_prompt: bool = True
    layers: tuple[Module, ...] = ()  # after the pooling, without a last Normalize
    normalizes: bool = False
    dimensions: int | None = None  # embeddings are cut to this width
    activation: str | None = None  # of a cross-encoder: the name of a class of torch.nn


def read_sentence_config(folder: Path, *, embeds: bool) -> SentenceConfig:
    """Without those files, an encoder's tokens are averaged and a decoder is pooled at its last token."""
    config = read_json(folder / "config.json")
    activation = (config.get("sentence_transformers") or {}).get("activation_fn")
    activation = activation or config.get("sbert_ce_default_activation_function")
    modules = [Module(_kind(name), folder / path) for name, path in read_modules(folder)]
    if not modules and embeds:
        return SentenceConfig(uses_chat_template=None, pooling=("lasttoken" if is_decoder(config) else "mean",))
    if not modules:
        return SentenceConfig(uses_chat_template=None, activation=activation)

    _check_order(modules, folder, embeds)
    named = sorted(folder.glob("sentence_*_config.json"))  # sentence_bert_config.json, or an older name
    transformer: dict[str, Any] = next(map(read_json, named), {})
    _check_transformer(transformer)
    shared = read_json(folder / "config_sentence_transformers.json")
    prompts = {name: text or "" for name, text in (shared.get("prompts") or {}).items()}
    if (default := shared.get("default_prompt_name")) and default not in prompts:
        raise LoadFailed(f"config_sentence_transformers.json has no prompt for its default_prompt_name '{default}'")
    layers = [module for module in modules[2:] if module.kind != "Dropout"]
    normalizes = bool(layers) and layers[-1].kind == "Normalize"
    return SentenceConfig(
        max_length=transformer.get("max_seq_length"),
        lower_case=bool(transformer.get("do_lower_case")),
        uses_chat_template="message" in transformer.get("modality_config", ()),
        template_arguments=(transformer.get("processing_kwargs") or {}).get("chat_template", {}),
        prompts=prompts,
        default_prompt=prompts[default] if default else "",
        pooling=_pooling_modes(modules[1]) if embeds else (),
        pools_prompt=not embeds or modules[1].config.get("include_prompt", True),
        layers=tuple(layers[:-1] if normalizes else layers),
        normalizes=normalizes,
        dimensions=shared.get("truncate_dim"),
        activation=shared.get("activation_fn") or activation,
    )


def _kind(name: str) -> str:
    """The classes have moved between releases, so only their own names count. Other code keeps its full name."""
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name


def _check_order(modules: list[Module], folder: Path, embeds: bool) -> None:
    kinds = [module.kind for module in modules]
    if embeds:
        known = kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= set(_LAYERS)
    else:
        known = kinds == ["Transformer"]
    if not known:
        expected = f"Transformer and Pooling, then any of {', '.join(_LAYERS)}" if embeds else "Transformer alone"
        raise _unsupported(f"{MODULES} lists {', '.join(kinds)}, and this family runs {expected}")
    if modules[0].folder != folder:
        raise LoadFailed("the model lies in a subfolder; save it again with a current sentence-transformers")
    for module in modules[1:]:
        if module.kind not in ("Normalize", "Dropout") and not module.config:
            raise LoadFailed(f"{MODULES} names {module.folder.name}, but its config.json is missing")
        for key in ("module_input_name", "module_output_name"):
            if module.config.get(key) not in (None, "sentence_embedding"):
                raise _unsupported(f"{module.folder.name} works on {module.config[key]}")


def _check_transformer(config: dict[str, Any]) -> None:
    if config.get("transformer_task") not in (None, "feature-extraction", "sequence-classification"):
        raise _unsupported(f"its sentence-transformers task is {config['transformer_task']}")
    stated = {name for key in _ARGUMENTS for name in config.get(key) or ()} - _HARMLESS_ARGUMENTS
    stated |= {f"processing_kwargs.{key}" for key in config.get("processing_kwargs") or () if key != "chat_template"}
    if stated:
        raise _unsupported(f"its sentence-transformers files set {', '.join(sorted(stated))}")


def _pooling_modes(module: Module) -> tuple[PoolingMode, ...]:
    config = module.config
    stated = config.get("pooling_mode") or [mode for flag, mode in _MODE_FLAGS.items() if config.get(flag)] or "mean"
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    if unknown := set(modes) - set(get_args(PoolingMode)):
        raise _unsupported(f"its pooling mode is {min(unknown)}")
    return cast(tuple[PoolingMode, ...], modes)


def _unsupported(cause: str) -> LoadFailed:
    return LoadFailed(f"{cause}; serve it with `family: handler` and a handler.py")
