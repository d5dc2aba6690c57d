"""Computes a step's texts in the fastest layout that gives the model's own results."""

import copy
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from deployments.engine.device_errors import check_devices, devices_of, explain
from deployments.engine.failures import Unbatchable
from deployments.engine.pooling.attention import NativePackedAttention, PackedAttention
from deployments.engine.pooling.heads import Head
from deployments.engine.pooling.kernels import packed_unless_it_fails
from deployments.engine.pooling.layouts import Alone, Layout, Packed, Padded
from deployments.protocol import TokenizedText
from deployments.protocol.errors import GenerationFailed, ModelyardError
from deployments.protocol.status import FastPath

logger = logging.getLogger(__name__)

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}  # as a share of the results' size
_SAME = 1e-6
_MOST_PADDING = {"cpu": 48, "cuda": 2048}  # tokens in one call of the model


class PoolingRunner:
    """Only one thread may use it. `probes` are the texts of the self-check, of several lengths."""

    def __init__(self, name: str, model: Any, head: Head, context: int, probes: list[TokenizedText]) -> None:
        self._name = name
        self._model = model
        self._head = head
        self._context = context
        self._devices = devices_of(model)
        self._probes = probes
        self._expected = self._compute(Alone(model), probes)
        self._has_kernels = False
        self.width = self._expected.shape[1]
        self.layout = self._choose_layout()

    @property
    def fast_paths(self) -> tuple[FastPath, ...]:
        in_use: dict[FastPath, bool] = {"packed_texts": type(self.layout) is Packed, "cpu_kernels": self._has_kernels}
        return tuple(path for path, used in in_use.items() if used)

    def run(self, texts: list[TokenizedText]) -> list[np.ndarray | ModelyardError]:
        """A failed step is run again one text at a time, so that only the text at fault fails."""
        try:
            vectors = self._compute(self.layout, texts)
        except Exception as error:
            if len(texts) == 1:
                return [explain(error, self._devices)]
            check_devices(self._devices)
        else:
            overflow = GenerationFailed("the model's result is not finite; in float16, try another `dtype`")
            return [vector if np.isfinite(vector).all() else overflow for vector in vectors]
        return [result for text in texts for result in self.run([text])]

    def adopt_kernels(self) -> None:
        """Moves the linear layers and the attention onto the CPU's kernels. If that raises, nothing has changed."""
        with packed_unless_it_fails(self._model):
            self._check(self.layout)
        self._has_kernels = True
        if type(self.layout) is Packed:
            native = self._try(
                "the attention kernel", lambda: Packed(self._model, NativePackedAttention, self._context)
            )
            self.layout = native or self.layout

    def _choose_layout(self) -> Layout:
        """On a GPU, padding costs less than a call of attention for each text."""
        model, device = self._model, self._devices[0].type
        if device == "cpu" and (packed := self._try("packing", lambda: Packed(model, PackedAttention, self._context))):
            return packed
        if padded := self._try("padding", lambda: Padded(model, _MOST_PADDING[device])):
            return padded
        logger.warning("%s runs one text at a time, since it can be neither packed nor padded", self._name)
        return Alone(model)

    def _try(self, description: str, make: Callable[[], Layout]) -> Layout | None:
        try:
            self._check(layout := make())
        except Exception as error:
            check_devices(self._devices)
            logger.info("%s: serving without %s: %s", self._name, description, error)
            return None
        return layout

    def _check(self, layout: Layout) -> None:
        """All probes go into one call, however much padding that takes."""
        singles_and_pairs = [[i for i, text in enumerate(self._probes) if text.is_pair == pair] for pair in (0, 1)]
        groups = layout.groups(self._probes) if type(layout) is Alone else list(filter(None, singles_and_pairs))
        found = self._compute(layout, self._probes, groups)
        if not (error := _distance(found, self._expected)) <= _TOLERANCES[self._model.dtype]:
            raise Unbatchable(f"its results differ from transformers' by {error:.1e}")
        self._check_isolation(layout, groups, found)

    def _check_isolation(self, layout: Layout, groups: list[list[int]], found: np.ndarray) -> None:
        """In 16 bits, rounding would hide a small leak between texts from the check above.

        So the shortest probe runs again in the same place, with other tokens in its neighbours and in the padding. The
        shapes are the same, and with them the rounding, unless experts are chosen by token.
        """
        if any("expert" in name for name, _ in self._model.named_modules()):
            return
        row = min(range(len(self._probes)), key=lambda row: len(self._probes[row]))
        changed = [text if index == row else _reversed(text) for index, text in enumerate(self._probes)]
        other, longest = copy.copy(layout), max(self._probes, key=len).token_ids
        other.padding_id = longest[len(longest) // 2]  # any ordinary token
        if not (error := _distance(self._compute(other, changed, groups)[row], found[row])) <= _SAME:
            raise Unbatchable(f"a text's result changes by {error:.1e} with its neighbours or its padding")

    @torch.inference_mode()
    def _compute(self, layout: Layout, texts: list[TokenizedText], groups: list[list[int]] | None = None) -> np.ndarray:
        groups = groups or layout.groups(texts)
        with layout.in_use():
            outputs = torch.cat([self._head(layout.inputs([texts[index] for index in group])) for group in groups])
        return outputs.float().cpu().numpy()[np.argsort(np.concatenate(groups))]


def _distance(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) + 1e-12))


def _reversed(text: TokenizedText) -> TokenizedText:
    """Its first and last tokens stay, since some heads look for them."""
    ids = list(text.token_ids)
    ids[1:-1] = reversed(ids[1:-1])
    return replace(text, token_ids=ids)
