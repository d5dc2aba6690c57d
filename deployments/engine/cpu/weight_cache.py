"""Keeps a model's packed weights in a file, which its replicas map, and so share.

A start that finds the file reads no checkpoint. It builds the model without filling in its weights, and gives each
parameter and buffer its part of the file.
"""

import copy
import logging
from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from deployments import loading
from deployments.config import ModelSettings
from deployments.engine.cpu import disk_cache, embedding, linear, packing
from deployments.engine.cpu.builds import Builder, BuildFailed, cache_key
from deployments.engine.cpu.kernels import build_kernels, load_kernels
from deployments.engine.cpu.packing import named_tensors, packable_names, restore_module
from deployments.loading.checkpoint import Checkpoint
from deployments.loading.lora.layers import LayerRef
from deployments.loading.sharding.cuts import Shard
from deployments.loading.sharding.weights import narrow

logger = logging.getLogger(__name__)

_NAME = "weights.pt"


def is_cacheable(settings: ModelSettings, checkpoint: Checkpoint, device: str) -> bool:
    is_packed = device == "cpu" and settings.compile and settings.dtype in ("auto", "float32")
    return is_packed and checkpoint.is_plain


class CachedWeights:
    """Make it before the checkpoint is read, so that it can tell whether the files have changed since."""

    def __init__(self, settings: ModelSettings, checkpoint: Checkpoint, shard: Shard | None = None) -> None:
        self._shard = shard
        self._settings = settings
        self._checkpoint = checkpoint
        self._stamp = checkpoint.stamp()
        self._description: dict[str, Any] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._layers: dict[str, LayerRef] = {}  # those that will be packed

    def load_model(self) -> Any | None:
        """The packed model, if the cache holds it and the kernels that it needs."""
        try:
            kernels = build_kernels(Builder.finding_only())
            if path := disk_cache.find(cache_key(self._inputs(kernels)), _NAME):
                load_kernels(kernels)
                return _build_model(self._shard, **_map(path))
        except BuildFailed:
            pass
        except Exception as error:
            logger.warning("Reading the checkpoint, since its cached weights fail: %s: %s", type(error).__name__, error)
        return None

    def record(self, model: Any) -> None:
        """Call it on the model as it was loaded. An architecture then wraps its layers, which changes their names."""
        configs = {"config": model.config, "generation_config": model.generation_config}
        self._description = {"model_class": type(model), **copy.deepcopy(configs)}
        packable = set(map(model.get_submodule, packable_names(model)))
        modules = model.named_modules(remove_duplicate=False)
        places = {name: name.rpartition(".") for name, module in modules if module in packable}
        self._layers = {name: LayerRef(model.get_submodule(parent), own) for name, (parent, _, own) in places.items()}
        tensors = named_tensors(model)
        self._tensors = {name: tensors[name] for name in tensors if name.rpartition(".")[0] not in places}

    def record_packed(self) -> None:
        """Call it once the model is packed."""
        for name, ref in self._layers.items():
            self._tensors |= {f"{name}.{part}": tensor for part, tensor in named_tensors(ref.layer).items()}

    def save(self, builder: Builder, kernels: Path) -> Callable[[], None]:
        """Writes the file, unless another replica has. Returns a function that moves the model's tensors onto it."""
        tensors, self._tensors = self._tensors, {}

        def write(target: Path) -> None:
            storages = {tensor.data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors.values()}
            disk_cache.make_room(sum(storages.values()))
            torch.save(self._description | {"tensors": tensors}, target)
            if self._checkpoint.stamp() != self._stamp:
                raise BuildFailed("the model's files have changed since they were read")

        mapped = _map(builder.cached(_NAME, self._inputs(kernels), write))["tensors"]

        def move() -> None:
            for name, tensor in tensors.items():
                tensor.set_(mapped[name].detach())  # in place, since a compiled step holds the same tensors

        return move

    def _inputs(self, kernels: Path) -> bytes:
        """All that decides the file's content. The name of the kernels stands for the layout of their panels."""
        settings = self._settings.model_dump(include={"family", "quantize", "trust_remote_code"})
        sources = sorted(Path(loading.__file__).parent.rglob("*.py"))
        sources += [Path(str(module.__file__)) for module in (embedding, linear, packing)] + [Path(__file__)]
        code = blake2b(b"".join(source.read_bytes() for source in sources)).hexdigest()
        return repr((self._stamp, settings, self._shard, kernels.name, transformers.__version__, code)).encode()


def _map(path: Path) -> dict[str, Any]:
    """The file is a pickle, and is trusted as the native code in the same folder is."""
    return torch.load(path, mmap=True, weights_only=False)


def _build_model(
    shard: Shard | None, model_class: Any, config: Any, generation_config: Any, tensors: dict[str, torch.Tensor]
) -> Any:
    # Weights that are never written take no memory. The meta device would do too, but it imports torch's compiler.
    with no_init_weights():
        model = model_class._from_config(config, dtype=torch.float32)
    if shard:
        narrow(model, shard)
    for name in packable_names(model):
        restore_module(model, name, tensors)
    for name, tensor in tensors.items():
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, tensor)
    if differing := named_tensors(model).keys() ^ tensors.keys():
        raise ValueError(f"the model and the file do not both have {min(differing)}")
    model.generation_config = generation_config
    return model.eval().requires_grad_(False)
