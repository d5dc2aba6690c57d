"""How the texts of a step are laid out as a model's inputs: packed into one row, or padded in groups of like length."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from deployments.engine.failures import Unbatchable
from deployments.engine.pooling.attention import IMPLEMENTATION, PackedAttention
from deployments.protocol import TokenizedText

_WINDOW_KEYS = ("sliding_window", "attention_chunk_size", "local_attention", "window_size", "attention_window")


@dataclass(frozen=True)
class ModelInputs:
    texts: list[TokenizedText]
    arguments: dict[str, Any]  # for the model's `forward`
    starts: np.ndarray  # of each text, among the hidden states flattened to [tokens, width]
    is_packed: bool = False


class Layout(ABC):
    def __init__(self, model: Any) -> None:
        self.model = model
        self.device = model.get_input_embeddings().weight.device
        self.padding_id: int = max(0, getattr(model.config, "pad_token_id", None) or 0)

    @abstractmethod
    def groups(self, texts: list[TokenizedText]) -> list[list[int]]:
        """The indices of the texts for each call of the model."""

    @abstractmethod
    def inputs(self, texts: list[TokenizedText]) -> ModelInputs: ...

    def in_use(self) -> AbstractContextManager[None]:
        """Wraps each call of the model."""
        return nullcontext()

    def _tensors(self, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        return {name: torch.from_numpy(array).to(self.device) for name, array in arrays.items()}


class Alone(Layout):
    """One text at a time, exactly as transformers runs it. The other layouts are checked against this one."""

    def groups(self, texts: list[TokenizedText]) -> list[list[int]]:
        return [[index] for index in range(len(texts))]

    def inputs(self, texts: list[TokenizedText]) -> ModelInputs:
        longest = max(map(len, texts))
        mask = np.arange(longest) < np.array([len(text) for text in texts])[:, None]
        arrays = {"attention_mask": mask.astype(np.int64)}
        for name, values in _flat_arrays(texts).items():
            arrays[name] = np.full(mask.shape, self.padding_id if name == "input_ids" else 0)
            arrays[name][mask] = values
        return ModelInputs(texts, self._tensors(arrays), np.arange(len(texts)) * longest)


class Padded(Alone):
    """Sorts the texts by length, and pads each group on the right. The model's own masks keep the padding out."""

    def __init__(self, model: Any, most_padding: int) -> None:
        """`most_padding` is as many tokens as cost about the same as one more call of the model."""
        super().__init__(model)
        self._most_padding = most_padding
        if "longrope" in str(getattr(model.config, "rope_parameters", "")):
            raise Unbatchable("with longrope, one long text changes how the others are rotated")

    def groups(self, texts: list[TokenizedText]) -> list[list[int]]:
        groups: list[list[int]] = []
        padding = 0
        for index in sorted(range(len(texts)), key=lambda index: (texts[index].is_pair, -len(texts[index]))):
            text, longest = texts[index], texts[groups[-1][0] if groups else index]
            padding += len(longest) - len(text)
            # BART's classifier refuses a batch that mixes single texts with pairs.
            if not groups or padding > self._most_padding or text.is_pair != longest.is_pair:
                groups.append([])
                padding = 0
            groups[-1].append(index)
        return groups


class Packed(Layout):
    """Joins the texts in one row with no padding. Our attention keeps them apart, and each counts its own positions."""

    def __init__(self, model: Any, attention: type[PackedAttention], context: int) -> None:
        super().__init__(model)
        self._attention = attention
        config = model.config
        # The self-check's texts are too short to show either of the first two faults.
        if any(0 < window < context for key in _WINDOW_KEYS if isinstance(window := getattr(config, key, None), int)):
            raise Unbatchable("it attends within a window")
        if "longrope" in str(getattr(config, "rope_parameters", "")):
            raise Unbatchable("it uses longrope")
        if config.is_encoder_decoder or not type(model).is_backend_compatible():
            raise Unbatchable("its layers compute attention themselves")

    def groups(self, texts: list[TokenizedText]) -> list[list[int]]:
        return [list(range(len(texts)))]

    def inputs(self, texts: list[TokenizedText]) -> ModelInputs:
        lengths = np.array([len(text) for text in texts])
        arrays = _flat_arrays(texts) | {"position_ids": np.concatenate([self._positions(text) for text in texts])}
        arguments = self._tensors({name: array[None] for name, array in arrays.items()})
        arguments["packed_attention"] = self._attention(lengths)
        return ModelInputs(texts, arguments, lengths.cumsum() - lengths, is_packed=True)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        config = self.model.config
        before, config._attn_implementation_internal = config._attn_implementation_internal, IMPLEMENTATION
        try:
            yield
        finally:
            config._attn_implementation_internal = before

    def _positions(self, text: TokenizedText) -> np.ndarray:
        if (padding := padding_position(self.model)) is None:
            return np.arange(len(text))
        counted = np.array(text.token_ids) != padding
        return counted.cumsum() * counted + padding


def padding_position(model: Any) -> int | None:
    """RoBERTa and its kin give their padding token the position of its id, and count the others from there on."""
    embeddings = getattr(model.base_model, "embeddings", None)
    return getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)


def _flat_arrays(texts: list[TokenizedText]) -> dict[str, np.ndarray]:
    arrays = {"input_ids": np.concatenate([text.token_ids for text in texts])}
    if any(text.type_ids for text in texts):
        arrays["token_type_ids"] = np.concatenate([text.type_ids or [0] * len(text) for text in texts])
    return arrays
