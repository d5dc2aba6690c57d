"""Turns a pooling model's vectors into what replies hold."""

from typing import Any

import numpy as np
from pydantic_core import to_json
from starlette.responses import JSONResponse

from deployments.api.wire import Json
from deployments.protocol import PoolingResult
from deployments.protocol.pooling import Activation


class NumbersReply(JSONResponse):
    """For a reply that is mostly floats, which pydantic writes ten times as fast as the standard library."""

    def render(self, content: Any) -> bytes:
        return to_json(content)


def activate(logits: np.ndarray, activation: Activation) -> np.ndarray:
    """A softmax is over the last axis."""
    logits = logits.astype(np.float64)
    if activation == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))
    if activation == "softmax":
        return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))
    return logits


def best_first(scores: np.ndarray) -> list[int]:
    return np.argsort(-scores, kind="stable").tolist()


def labelled(labels: tuple[str, ...], scores: np.ndarray, top_k: int | None = None) -> list[Json]:
    return [{"label": labels[index], "score": float(scores[index])} for index in best_first(scores)[:top_k]]


def predictions(result: PoolingResult, activation: Activation | None, top_k: int | None = None) -> list[list[Json]]:
    """For each input, its labels by their scores. Without an `activation`, the checkpoint's applies."""
    assert result.classifier
    scores = activate(result.values, activation or result.classifier.activation)
    return [labelled(result.classifier.labels, row, top_k) for row in scores]


def usage(result: PoolingResult) -> Json:
    return {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens}
