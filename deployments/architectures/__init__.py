"""What each architecture adds to the engine's runner. A new file here needs no registration."""

import importlib
import pkgutil
from typing import Any

from deployments.engine.architecture import Architecture
from deployments.engine.failures import Unbatchable
from deployments.families import Family


def architecture_class(model: Any, family: type[Family]) -> type[Architecture]:
    """Raises Unbatchable for a model that only `generate` can run."""
    if not type(model).__module__.startswith("transformers.models."):
        raise Unbatchable("it runs its own code")
    architecture = _by_model_type().get(model.config.model_type, Architecture)
    # The self-check cannot see how a model treats media or its encoder, so such a model needs a class of its own.
    if architecture is Architecture and (family.encoder_decoder or family.reads_media):
        raise Unbatchable(f"there is no batched form of {model.config.model_type}")
    config = model.config.get_text_config(decoder=True)
    if others := set(getattr(config, "layer_types", None) or ()) - architecture.layer_types:
        raise Unbatchable(f"it has layers of type {', '.join(sorted(others))}")
    for setting in ("attention_chunk_size", "use_bidirectional_attention", "index_topk", "blocksparse_block_size"):
        if getattr(config, setting, None):
            raise Unbatchable(f"its attention depends on {setting}")
    return architecture


def _by_model_type() -> dict[str, type[Architecture]]:
    modules = [importlib.import_module(each.name) for each in pkgutil.iter_modules(__path__, f"{__name__}.")]
    classes = [each for module in modules for each in vars(module).values() if isinstance(each, type)]
    return {name: each for each in classes if issubclass(each, Architecture) for name in each.model_types}
