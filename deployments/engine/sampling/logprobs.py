"""The log-probabilities of tokens that are already chosen."""

import numpy as np
import torch

from deployments.engine.sampling.params import Sample
from deployments.engine.transfer import upload


def score(logits: torch.Tensor, tokens: list[int], alternatives: int) -> list[Sample]:
    """A row of logits for each token. Each sample also lists the likeliest tokens of its row."""
    logprobs = logits.float().log_softmax(-1)
    chosen = logprobs.gather(1, upload(np.array(tokens, np.int64), logits.device)[:, None])[:, 0]
    values, indices = logprobs.topk(min(alternatives, logprobs.shape[1]))
    rows = zip(tokens, chosen.tolist(), indices.tolist(), values.tolist(), strict=True)
    return [Sample(token, own, tuple(zip(others, theirs, strict=True))) for token, own, others, theirs in rows]
