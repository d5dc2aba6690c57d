"""A loaded model as its adapters see it: its layers under every name that a trainer may have known them by."""

import copy
import re
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from deployments.config import ModelSettings
from deployments.loading.failures import describe
from deployments.loading.files import descriptions, is_gguf
from deployments.loading.lora.layers import LayerRef, adaptable_layers
from deployments.loading.lora.mixtures import RouterProjection, is_grouped
from deployments.loading.lora.processor import BaseProcessor
from deployments.loading.lora.text import BaseText


class LoraBase:
    """Make it before an architecture wraps the model's layers, which changes their names."""

    def __init__(
        self, model: Any, settings: ModelSettings, weight_of: Callable[[LayerRef, str], Any] | None = None
    ) -> None:
        """`weight_of` gives a layer's tensor of some name, if the model's own are in other processes."""
        self.settings = settings
        self.weight_of = weight_of
        self.layers: dict[str, LayerRef] = {}
        self.routers: set[str] = set()  # among the layers
        self.experts: dict[str, dict[str, LayerRef]] = {}  # apart from the layers: by module, then by parameter
        self._model = model
        self.kinds = {name: type(module).__name__ for name, module in model.named_modules(remove_duplicate=False)}
        self.output_layer = ""
        self.unusable: str | None = None  # why this model takes no adapters
        try:
            for name, ref in adaptable_layers(model).items():
                if is_grouped(ref.layer):
                    module, _, parameter = name.rpartition(".")
                    self.experts.setdefault(module, {})[parameter] = ref
                else:
                    self.layers[name] = ref
            self.routers = {name for name, ref in self.layers.items() if isinstance(ref.layer, RouterProjection)}
            output = model.get_output_embeddings()
            self.output_layer = next((name for name, ref in self.layers.items() if ref.layer is output), "")
        except Exception as error:  # remote code may lack what these ask for, and must still load without adapters
            self.unusable = describe(error)

    @cached_property
    def is_gguf(self) -> bool:
        return is_gguf(descriptions(self.settings.source, self.settings.revision, code=False))

    @cached_property
    def text(self) -> BaseText:
        return BaseText(self.settings)

    @cached_property
    def processor(self) -> BaseProcessor:
        return BaseProcessor(self.settings)

    @cached_property
    def _transforms(self) -> list[Any]:
        """On first use, since transformers compiles the patterns of every architecture that it knows."""
        return get_model_conversion_mapping(self._model)

    def names_for(self, saved: Collection[str]) -> dict[str, str]:
        """What the model calls each of an adapter's layers, under the one naming that explains the most of them."""
        namings: list[Callable[[str], str]] = [str, self._converter(), self._inside_language_model]
        candidates = ({name: naming(name) for name in saved} for naming in namings)
        return max(candidates, key=lambda names: sum(name in self.kinds for name in names.values()))

    def _converter(self) -> Callable[[str], str]:
        """From the names in transformers 4 and in checkpoints. A weight that loading splits or fuses keeps its name."""
        transforms = copy.deepcopy(self._transforms)  # they remember what they have matched
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]

        def convert(name: str) -> str:
            renamed, converted = rename_source_key(f"{name}.weight", renamings, converters)
            return name if converted else renamed.removesuffix(".weight")

        return convert

    @staticmethod
    def _inside_language_model(name: str) -> str:
        """From the names in a vision checkpoint that was loaded as a causal model, without its image encoder."""
        return re.sub(r"^model\.", "model.language_model.", name)
