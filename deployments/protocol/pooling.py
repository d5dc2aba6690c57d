"""What a pooling model is asked, and what it answers. Such a model gives one vector for each text, in one pass."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Input = str | tuple[str, str] | list[int]  # a text, a pair of texts, or token ids
PoolingTask = Literal["embed", "classify", "rerank", "zero_shot"]
Activation = Literal["softmax", "sigmoid", "none"]


@dataclass(frozen=True)
class Truncation:
    """Cuts an input that is too long, which would otherwise be an error."""

    side: Literal["left", "right"] | None = None  # None: as the tokenizer says
    length: int | None = None  # None: the model's own
    strategy: Literal["longest_first", "only_first"] = "longest_first"  # which text of a pair is cut
    second_length: int | None = None  # a pair's second text is first cut to this many tokens


@dataclass(frozen=True)
class PoolingRequest:
    task: PoolingTask
    inputs: list[Input]
    fields: list[str]  # for each input, its place in the request's body, which an error names
    truncation: Truncation | None = None
    add_special_tokens: bool | None = None  # None: texts get them, and token ids must bring them
    prompt_name: str | None = None  # None: the checkpoint's default prompt, if it has one
    normalize: bool | None = None  # this and the next are for embeddings; None: as the checkpoint says
    dimensions: int | None = None


@dataclass(frozen=True)
class ClassifierInfo:
    """What turns a classifier's logits into labelled scores."""

    labels: tuple[str, ...]
    activation: Activation  # that of transformers' text-classification pipeline
    rerank_activation: Activation  # that of sentence-transformers' CrossEncoder
    entailment: int | None  # which label means entailment, in a model of natural-language inference


@dataclass(frozen=True)
class PoolingResult:
    values: np.ndarray  # [inputs, width] in float32: embeddings, or a classifier's logits
    prompt_tokens: int
    classifier: ClassifierInfo | None = None
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0


@dataclass(frozen=True)
class TokenizedText:
    """One input, as the model reads it."""

    token_ids: list[int]
    type_ids: list[int] | None = None  # for BERT and its kin: which text of a pair each token belongs to
    is_pair: bool = False
    prompt_length: int = 0  # the leading tokens that pooling leaves out

    def __len__(self) -> int:
        return len(self.token_ids)
