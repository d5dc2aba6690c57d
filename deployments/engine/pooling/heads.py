"""Runs the model on a layout's inputs, and reduces each text's hidden states to one vector."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from deployments.engine.pooling.layouts import ModelInputs
from deployments.engine.tasks import layers_of
from deployments.loading.sentence_config import PoolingMode

Head = Callable[[ModelInputs], torch.Tensor]  # gives [texts, width]


class EmbeddingHead:
    def __init__(self, model: Any, modes: tuple[PoolingMode, ...], layers: torch.nn.Module) -> None:
        self._model = model
        self._modes = modes
        self._layers = layers.to(model.device)

    def __call__(self, inputs: ModelInputs) -> torch.Tensor:
        hidden = self._model(**inputs.arguments)[0].flatten(0, 1).to(self._model.device, torch.float32)
        return self._layers(torch.cat([_pool(hidden, inputs, mode) for mode in self._modes], dim=1))


def _pool(hidden: torch.Tensor, inputs: ModelInputs, mode: PoolingMode) -> torch.Tensor:
    """Every mode is a weighted sum of some of a text's tokens, or their maximum. One call does it for all texts."""
    # A prompt that leaves no token of the text, as for an empty one, leaves the last token to be pooled.
    pooled = [np.arange(min(text.prompt_length, len(text) - 1), len(text)) for text in inputs.texts]
    if mode in ("cls", "lasttoken"):
        pooled = [positions[:1] if mode == "cls" else positions[-1:] for positions in pooled]
    rows = np.concatenate([start + positions for start, positions in zip(inputs.starts, pooled, strict=True)])
    offsets = np.cumsum([0, *map(len, pooled[:-1])])
    tensor = partial(torch.as_tensor, device=hidden.device)
    bag = partial(torch.nn.functional.embedding_bag, tensor(rows), hidden, tensor(offsets))
    if mode == "max":
        return bag(mode="max")
    weights = np.concatenate([_weights(positions, mode) for positions in pooled])
    return bag(mode="sum", per_sample_weights=tensor(weights, dtype=torch.float32))


def _weights(positions: np.ndarray, mode: PoolingMode) -> np.ndarray:
    if mode == "weightedmean":
        return (positions + 1) / (positions + 1).sum()
    return np.full(len(positions), len(positions) ** (-0.5 if mode == "mean_sqrt_len_tokens" else -1.0))


class ClassifierHead:
    """Gives the logits of the model's own head."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, inputs: ModelInputs) -> torch.Tensor:
        if hasattr(self._model, "score") and len(inputs.texts) > 1:
            return self._score_last_tokens(inputs)
        if inputs.is_packed and len(inputs.texts) > 1:
            return self._score_first_tokens(inputs)
        return self._model(**inputs.arguments).logits

    def _score_last_tokens(self, inputs: ModelInputs) -> torch.Tensor:
        """A decoder's head reads the last token that is not padding. Its own code for that cannot see packed texts."""
        padding = self._model.config.get_text_config().pad_token_id
        last = [np.flatnonzero(np.array(text.token_ids) != padding).max(initial=0) for text in inputs.texts]
        hidden = self._model.base_model(**inputs.arguments)[0].flatten(0, 1)
        return self._model.score(hidden[torch.as_tensor(inputs.starts + last, device=hidden.device)])

    def _score_first_tokens(self, inputs: ModelInputs) -> torch.Tensor:
        """An encoder's head reads the first token. After the last layer, the row becomes a batch of those alone."""
        *_, last_layer = layers_of(self._model.base_model)
        with last_layer.register_forward_hook(lambda _layer, _arguments, hidden: hidden[0, inputs.starts, None]):
            return self._model(**inputs.arguments).logits
