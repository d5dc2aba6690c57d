"""Finds what would stop an adapter from loading onto a base, without loading that base's weights."""

from functools import cached_property

from deployments.config import ModelSettings
from deployments.loading.checks import is_examined
from deployments.loading.configs import is_native, load_config
from deployments.loading.failures import explaining
from deployments.loading.files import descriptions
from deployments.loading.listing import file_names
from deployments.loading.lora.base import LoraBase
from deployments.loading.lora.config import read_lora_config
from deployments.loading.lora.files import WEIGHT_FILES, adapter_descriptions, weight_file
from deployments.loading.lora.origin import check_origin
from deployments.loading.lora.reader import read_adapter_text, read_lora
from deployments.loading.lora.tensors import check_contents, opened
from deployments.loading.lora.text import read_generation, read_template
from deployments.loading.weightless import weightless_model
from deployments.loading.weights import embedding_rows


class AdapterChecks:
    """For the adapters of one model. Hub ids are examined only if `hub`, and their weights only if they are cached."""

    def __init__(self, settings: ModelSettings, *, hub: bool) -> None:
        self._settings = settings
        self._hub = hub

    def check(self, source: str) -> None:
        """Raises LoadFailed. What depends on files that are not examined is taken to be right."""
        if self._examines(source):
            with explaining("its files"):
                self._check(source)

    def _check(self, source: str) -> None:
        folder = adapter_descriptions(source, None)
        config = read_lora_config(folder)
        check_origin(config.base_model_name_or_path, self._settings.source)
        weight_file(file_names(source, folder))
        if self._base:
            read_adapter_text(folder, self._base)
        else:
            read_template(folder)
            read_generation(folder)
        if not any((folder / name).is_file() for name in WEIGHT_FILES):
            return
        if self._base:
            read_lora(folder, self._base)
        else:
            with opened(folder) as contents:
                check_contents(contents, config)

    def _examines(self, source: str) -> bool:
        return is_examined(source, self._hub)

    @cached_property
    def _base(self) -> LoraBase | None:
        """The model's layers without their weights. None if its config alone does not show them."""
        settings = self._settings
        if not all(map(self._examines, filter(None, (settings.source, settings.tokenizer)))):
            return None
        try:
            folder = descriptions(settings.source, settings.revision, code=False)
            if not is_native(folder):  # also a merged adapter, whose base may be elsewhere
                return None
            config = load_config(folder, trust_remote_code=False)
            if rows := embedding_rows(folder.glob("model*.safetensors")):
                config.get_text_config(decoder=True).vocab_size = rows
            return LoraBase(weightless_model(config, settings), settings)
        except Exception:
            return None  # the model's own checks report why
