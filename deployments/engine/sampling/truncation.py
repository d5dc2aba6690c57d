"""The settings that drop unlikely tokens before the draw: top-k, the nucleus and their kin. None of them sorts.

Each takes [rows, vocabulary] probabilities, whose sum is below 1 once an earlier one has dropped some, and returns
which tokens to keep. Tokens that tie at a threshold are all kept.
"""

from collections.abc import Callable

import torch

from deployments.engine.sampling.rows import Rows

Quantile = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def weighted_quantile(keys: torch.Tensor, weights: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """For each row, the smallest key such that the keys up to it have more than the row's share of the weight.

    keys and weights: [rows, n] in float32, not negative. shares: [rows, 1] in float64; 1 gives the largest key that
    has weight. Such floats are ordered as their bits are, so this is a radix select: three histograms find the 31 bits
    of the result, the highest first.
    """
    bits, weights = keys.view(torch.int32) & 0x7FFFFFFF, weights.double()
    remaining = shares * weights.sum(1, keepdim=True)
    found = torch.zeros_like(shares, dtype=torch.long)
    for shift, width in ((20, 11), (10, 10), (0, 10)):
        digits = (bits >> shift & (1 << width) - 1).long()
        candidates = weights * (bits >> shift + width == found.int())
        histogram = weights.new_zeros(len(keys), 1 << width).scatter_add_(1, digits, candidates)
        totals = histogram.cumsum(1)
        digit = ((totals <= remaining) & (totals < totals[:, -1:])).sum(1, keepdim=True)
        remaining = (remaining - (totals - histogram).gather(1, digit)).clamp(min=0)
        found = found << width | digit
    return found.int().view(torch.float32)


def _top_k(probabilities: torch.Tensor, rows: Rows, quantile: Quantile) -> torch.Tensor:
    dropped = (1 - (rows["top_k"] - 0.5) / probabilities.shape[1]).clamp(min=0)
    return probabilities >= quantile(probabilities, torch.ones_like(probabilities), dropped)


def _top_p(probabilities: torch.Tensor, rows: Rows, quantile: Quantile) -> torch.Tensor:
    return probabilities >= quantile(probabilities, probabilities, 1 - rows["top_p"])


def _min_p(probabilities: torch.Tensor, rows: Rows, _: Quantile) -> torch.Tensor:
    return probabilities >= rows["min_p"].float() * probabilities.amax(1, keepdim=True)


def _typical_p(probabilities: torch.Tensor, rows: Rows, quantile: Quantile) -> torch.Tensor:
    probabilities = _normalized(probabilities)
    surprise = (probabilities.log() + _entropy(probabilities)).abs()
    return surprise <= quantile(surprise, probabilities, rows["typical_p"])


def _epsilon_cutoff(probabilities: torch.Tensor, rows: Rows, _: Quantile) -> torch.Tensor:
    return _at_least(_normalized(probabilities), rows["epsilon_cutoff"].float())


def _eta_cutoff(probabilities: torch.Tensor, rows: Rows, _: Quantile) -> torch.Tensor:
    probabilities, cutoff = _normalized(probabilities), rows["eta_cutoff"].float()
    return _at_least(probabilities, cutoff.minimum(cutoff.sqrt() * (-_entropy(probabilities)).exp()))


# By the name of their setting, in the order of transformers' `generate`.
TRUNCATIONS = {
    "top_k": _top_k,
    "top_p": _top_p,
    "min_p": _min_p,
    "typical_p": _typical_p,
    "epsilon_cutoff": _epsilon_cutoff,
    "eta_cutoff": _eta_cutoff,
}


def _normalized(probabilities: torch.Tensor) -> torch.Tensor:
    return probabilities / probabilities.sum(1, keepdim=True)


def _entropy(probabilities: torch.Tensor) -> torch.Tensor:
    return torch.special.entr(probabilities).sum(1, keepdim=True)


def _at_least(probabilities: torch.Tensor, threshold: torch.Tensor) -> torch.Tensor:
    """The likeliest token is always kept."""
    return probabilities >= threshold.minimum(probabilities.amax(1, keepdim=True))
