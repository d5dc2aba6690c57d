"""Imports transformers' core without the parts that only images, training, torch.compile or several ranks use.

Left to itself it imports torchvision, SciPy, torch._dynamo, Triton, SymPy and DTensor for any model, which takes a
quarter of a replica's start. Code that does need one of them later imports it as usual.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from deployments.config import ModelSettings


def import_transformers(settings: ModelSettings, on_gpu: bool) -> None:
    """Call it before anything else imports transformers. It does nothing for a model that may need all of it."""
    needs_all = on_gpu or settings.traits.reads_media or settings.trust_remote_code or settings.draft
    if needs_all or not sys.modules.keys().isdisjoint(("transformers", "torchvision", "scipy", "torch._dynamo")):
        return
    import torch

    with (
        _in_place_of("torchvision", None),
        _in_place_of("scipy", None),
        patch.object(torch.distributed, "is_available", lambda: False),
    ):
        from transformers import utils

        # Each remembers its first answer, so transformers goes on as on a machine without these.
        utils.is_torchvision_available(), utils.is_scipy_available(), utils.is_torch_distributed_available()
    # It has just read the sources of all its models, and remembers that under their folder but not under this file.
    define = utils.import_utils.define_import_structure
    with patch.object(utils.import_utils, "define_import_structure", lambda file: define(Path(file).parent)):
        import_module("transformers.models")
    _import_without(
        "torch.nn.attention.flex_attention", "torch.fx.experimental.symbolic_shapes.has_free_unbacked_symbols"
    )
    with _without_marks_for_dynamo(torch):
        import_module("transformers.modeling_utils")
        _import_without(
            "transformers.masking_utils", "torch._dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex"
        )


def _import_without(module: str, function: str) -> None:
    """The module's own import of this function is put off until it calls it."""
    home, _, name = function.rpartition(".")
    if home not in sys.modules:
        stand_in = ModuleType(home)
        setattr(stand_in, name, lambda *args, **kwargs: getattr(import_module(home), name)(*args, **kwargs))
        with _in_place_of(home, stand_in):
            import_module(module)


@contextmanager
def _in_place_of(name: str, stand_in: Any) -> Iterator[None]:
    """With None, the module appears not to be installed."""
    sys.modules[name] = stand_in
    try:
        yield
    finally:
        del sys.modules[name]


@contextmanager
def _without_marks_for_dynamo(torch: ModuleType) -> Iterator[None]:
    """Meanwhile the decorators that tell torch.compile how to treat a function leave it as it is."""
    vars(torch)["_dynamo"] = stand_in = _Dynamo()
    try:
        with patch.multiple(torch.compiler, disable=_unmarked, allow_in_graph=_unmarked):
            yield
    finally:
        if vars(torch)["_dynamo"] is stand_in:  # importing the real one replaces it
            del vars(torch)["_dynamo"]


def _unmarked(function: Any = None, *_: Any, **__: Any) -> Any:
    return _unmarked if function is None else function


class _Dynamo:
    allow_in_graph = assume_constant_result = staticmethod(_unmarked)

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("torch._dynamo"), name)
