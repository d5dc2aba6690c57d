"""Finds what is sure to stop a model from loading, without loading its weights or running its code."""

import fnmatch
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import get_safetensors_metadata
from safetensors import safe_open

from deployments.config import ModelSettings, is_template
from deployments.loading.chat_template import read_chat_template
from deployments.loading.configs import check_family, check_pooling_family, check_trust, headless_class, load_config
from deployments.loading.draft import draft_settings
from deployments.loading.failures import explaining, label
from deployments.loading.files import (
    INDEX,
    WEIGHTS,
    adapter_base,
    descriptions,
    fetch_modules,
    is_gguf,
    no_weights,
    read_json,
    tokenizer_files,
)
from deployments.loading.gguf.source import is_here
from deployments.loading.hub_kernels import check_quantization
from deployments.loading.listing import HANDLERS, check_not_trainer_output, check_shards, file_names, is_hub_id
from deployments.loading.lora.config import check_usable
from deployments.loading.merging import check_mergeable
from deployments.loading.quantized.methods import check_quantizer
from deployments.loading.sentence_config import read_sentence_config
from deployments.loading.sharding.checks import check_shardable
from deployments.loading.tokenizers import check_tokenizer, processor_folder
from deployments.loading.weightless import weightless_model
from deployments.protocol.errors import LoadFailed


@dataclass(frozen=True)
class _Source:
    name: str  # a Hub id or a path
    folder: Path
    files: set[str]


def find_problems(
    settings: ModelSettings, *, hub: bool, base_must_exist: bool = True, on_gpu: bool = False
) -> list[tuple[str, str]]:
    """Returns the setting at fault and the cause, for each problem.

    Hub ids are examined only if `hub`. What depends on a source that is not examined is taken to be right.
    `on_gpu` says that the model is sure to run on a GPU, where some formats need an extra.
    """
    return _Checks(settings, hub, base_must_exist, on_gpu).run()


def is_examined(source: str, hub: bool) -> bool:
    """A folder that is not here may be on another machine."""
    return hub if is_hub_id(source) else is_here(source)


class _Checks:
    def __init__(self, settings: ModelSettings, hub: bool, base_must_exist: bool, on_gpu: bool) -> None:
        self._settings = settings
        self._hub = hub
        self._base_must_exist = base_must_exist
        self._on_gpu = on_gpu
        self._problems: list[tuple[str, str]] = []

    def run(self) -> list[tuple[str, str]]:
        settings = self._settings
        # A failure that reaches this block leaves nothing more to examine in the source.
        with self._blaming("source"):
            if own := self._open(settings.source, settings.revision):
                if settings.traits.runs_own_code:
                    _check_handler(own)
                else:
                    self._check_checkpoint(own)
        with self._blaming("tokenizer"):
            if settings.tokenizer and is_examined(settings.tokenizer, self._hub):
                check_tokenizer([tokenizer_files(settings.tokenizer, settings.trust_remote_code)], settings)
        with self._blaming("speculation.draft"):
            if settings.draft and is_examined(settings.draft, self._hub):
                draft = _Checks(draft_settings(settings), self._hub, self._base_must_exist, self._on_gpu)
                self._problems += [("speculation.draft", cause) for _, cause in draft.run()]
        with self._blaming("chat_template"):
            template = settings.chat_template
            if template and (is_template(template) or Path(template).is_file()):  # it may be on another machine
                read_chat_template(template)
        return self._problems

    def _check_checkpoint(self, own: _Source) -> None:
        settings = self._settings
        check_not_trainer_output(own.folder, own.name)
        base = own
        if settings.traits.pools and adapter_base(own.folder):
            check_pooling_family(own.folder, settings)
        if named := adapter_base(own.folder):
            with self._blaming("source"):
                _check_adapter(own)
            if not (opened := self._open_base(*named)):
                return
            base = opened
        right_family = False
        with self._blaming("family" if "config.json" in base.files else "source"):
            (check_pooling_family if settings.traits.pools else check_family)(base.folder, settings)
            right_family = True
        with self._blaming("source"):
            _check_weights(base)
        with self._blaming("trust_remote_code"):
            if right_family:
                check_trust(base.folder, settings.trust_remote_code)
                check_quantization(base.folder, settings.trust_remote_code)
        with self._blaming("source"):
            if right_family:
                check_quantizer(base.folder, settings, self._on_gpu, merging=base is not own)
        with self._blaming("tensor_parallel"):
            if right_family and settings.tensor_parallel > 1:
                check_shardable(own.folder, settings)
        with self._blaming("family"):
            if right_family and not settings.traits.pools:
                _check_head(base, settings)
        with self._blaming("source"):
            if right_family and settings.traits.pools:
                fetch_modules(own.name, own.folder, weights=False)
                read_sentence_config(own.folder, embeds=settings.traits.interface == "embed")
        with self._blaming("source"):
            if right_family and settings.traits.reads_media:
                processor_folder([own.folder, base.folder], settings)
        with self._blaming("tokenizer"):
            if not settings.tokenizer:
                check_tokenizer([own.folder, base.folder], settings)

    def _open_base(self, source: str, revision: str | None) -> _Source | None:
        if self._base_must_exist and not is_hub_id(source) and not is_here(source):
            raise LoadFailed(
                f"the adapter's base model {source} does not exist; "
                "correct base_model_name_or_path in its adapter_config.json"
            )
        if base := self._open(source, revision):
            check_not_trainer_output(base.folder, base.name)
        return base

    def _open(self, source: str, revision: str | None) -> _Source | None:
        if not is_examined(source, self._hub):
            return None
        folder = descriptions(source, revision, self._settings.trust_remote_code)
        return _Source(source, folder, file_names(source, folder))

    @contextmanager
    def _blaming(self, key: str) -> Iterator[None]:
        """Records a failure as a problem of that setting, and goes on after the block."""
        try:
            with explaining("its files"):
                yield
        except LoadFailed as error:
            self._problems.append((key, error.message))


def _check_handler(source: _Source) -> None:
    if source.files.isdisjoint(HANDLERS):
        raise LoadFailed(f"'{label(source.name)}' has neither handler.py nor pipeline.py")


def _check_adapter(source: _Source) -> None:
    check_mergeable(source.folder)
    check_usable(read_json(source.folder / "adapter_config.json"))
    if source.files.isdisjoint(("adapter_model.safetensors", "adapter_model.bin")):
        raise LoadFailed(f"'{label(source.name)}' holds no weights: no adapter_model.safetensors or adapter_model.bin")


def _check_weights(source: _Source) -> None:
    if is_gguf(source.folder):
        return
    check_shards(source.folder, source.files)
    if not any(fnmatch.filter(source.files, pattern) for pattern in (INDEX, *WEIGHTS)):
        raise no_weights(source.name)


def _check_head(source: _Source, settings: ModelSettings) -> None:
    """A backbone that was saved alone still loads if its only head is tied to its embeddings, as GPT-2's is."""
    if settings.traits.reads_media or not (saved_as := headless_class(source.folder)):
        return
    if not (tensors := _tensor_names(source)):
        return
    config = load_config(source.folder, trust_remote_code=False)
    if not settings.traits.encoder_decoder:
        config.is_decoder = True  # or an encoder's causal class prints a warning
    model = weightless_model(config, settings)
    saved = {name.partition(".")[0] for name in tensors}
    if model.base_model_prefix in saved:
        return  # it was saved with some head, which transformers may know under another name
    needed = {name.partition(".")[0] for name, _ in model.named_parameters() if name not in model.all_tied_weights_keys}
    if missing := sorted(needed - saved - {model.base_model_prefix}):
        raise LoadFailed(
            f"'{label(source.name)}' is a {saved_as}, without the weights that generate text ({', '.join(missing)}); "
            "serve it with `family: handler` and a handler.py"
        )


def _tensor_names(source: _Source) -> list[str]:
    """Empty if they cannot be known without the weights themselves."""
    if "model.safetensors" not in source.files:
        return list(read_json(source.folder / INDEX).get("weight_map", ()))
    if (whole := source.folder / "model.safetensors").is_file():
        with safe_open(whole, "pt") as tensors:
            return list(tensors.keys())
    try:
        return list(get_safetensors_metadata(source.name, revision=source.folder.name).weight_map)  # only its header
    except Exception:
        return []  # offline
