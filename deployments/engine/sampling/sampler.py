"""Chooses each sequence's next token from its logits, as transformers' `generate` would."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from deployments.engine.sampling.processors import processors, warpers
from deployments.engine.sequence import Sequence
from deployments.worker.decoding import Decoding


class Constraint(Protocol):
    def allowed(self) -> np.ndarray: ...

    def accept(self, token_id: int) -> None: ...


@dataclass(frozen=True, slots=True)
class Sample:
    """Log-probabilities are the model's own, before any penalty or temperature."""

    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


class Sampler:
    """One sequence's settings and its own random generator, so that its neighbours cannot change its text."""

    def __init__(
        self, decoding: Decoding, sequence: Sequence, device: torch.device, seed: int, constraint: Constraint | None
    ) -> None:
        self.decoding = decoding
        self.seed = seed
        self.constraint = constraint
        self._sequence = sequence
        self._processors = processors(decoding, sequence, device)
        self._warpers = warpers(decoding, device)
        self._generator = torch.Generator(device).manual_seed(seed) if decoding.sampled else None

    @property
    def is_greedy(self) -> bool:
        """Whether the highest logit is the answer."""
        return not (self.decoding.sampled or self._processors or self.constraint)

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        """[vocabulary] in; the token and the highest score out, still on the device."""
        scores = logits[None].float()
        if self._processors:
            history = torch.tensor([self._sequence.tokens]).to(scores.device, non_blocking=True)
            scores = scores.clone()
            for process in self._processors:
                scores = process(history, scores)
        scores = scores[:, : self.decoding.vocab_size]
        if self.constraint:
            scores = self._constrain(scores, logits, self.constraint)
        token = self._draw(scores) if self.decoding.sampled else scores.argmax(-1, keepdim=True)
        return torch.cat([token.double(), scores.amax(1, keepdim=True).double()], dim=1)[0]

    def _constrain(self, scores: torch.Tensor, logits: torch.Tensor, constraint: Constraint) -> torch.Tensor:
        """Where the other settings ban all that the grammar allows, the grammar wins."""
        banned = torch.from_numpy(~constraint.allowed()[: scores.shape[1]]).to(scores.device, non_blocking=True)
        scores = scores.masked_fill(banned, -math.inf)
        return torch.where(scores.max() > -math.inf, scores, logits[: len(banned)].masked_fill(banned, -math.inf))

    def _draw(self, scores: torch.Tensor) -> torch.Tensor:
        settings = self.decoding.parameters
        scores = scores / (settings.temperature or 1.0)
        # The other warpers sort, which costs far less among the top k alone.
        kept, tokens = scores.topk(min(settings.top_k, scores.shape[1])) if settings.top_k else (scores, None)
        for warp in self._warpers:
            kept = warp(kept, kept)
        scores = kept if tokens is None else torch.full_like(scores, -math.inf).scatter(1, tokens, kept)
        # This is how torch.multinomial draws, less its checks, which would wait for the device.
        noise = torch.empty_like(scores).exponential_(generator=self._generator).clamp_(min=1e-30)
        return (scores.softmax(-1) / noise).argmax(-1, keepdim=True)


def sample(logits: torch.Tensor, samplers: list[Sampler]) -> list[Sample | Exception]:
    """A row of logits for each sampler. One that fails spoils no other, and the device is waited for once."""
    vocab_size = samplers[0].decoding.vocab_size
    best = _best(logits[:, :vocab_size])
    rows: list[torch.Tensor | Exception] = []
    for index, sampler in enumerate(samplers):
        try:
            row = best[index] if sampler.is_greedy else sampler.choose(logits[index])
            if (count := sampler.decoding.logprobs) is not None:
                row = torch.cat([row, _rank(logits[index, None], row[:1].long(), count)[0]])
            rows.append(row)
        except Exception as error:
            rows.append(error)
    numbers = iter(torch.cat([best[0, :0], *(row for row in rows if isinstance(row, torch.Tensor))]).tolist())
    return [row if isinstance(row, Exception) else _read([next(numbers) for _ in range(len(row))]) for row in rows]


def score(logits: torch.Tensor, tokens: list[int], count: int) -> list[Sample]:
    """The log-probabilities of tokens that are already known, each with `count` alternatives."""
    rows = _rank(logits, torch.tensor(tokens, dtype=torch.long, device=logits.device), count).tolist()
    return [_ranked(token, row) for token, row in zip(tokens, rows, strict=True)]


def _best(logits: torch.Tensor) -> torch.Tensor:
    """[rows, 2]: the highest logit's token and value. NaN counts as the highest."""
    if logits.device.type == "cpu":  # numpy's argmax is vectorised, and many times faster than torch's
        array = logits.float().numpy()
        tokens = array.argmax(1)
        return torch.from_numpy(np.stack([tokens, array[np.arange(len(array)), tokens]], axis=1))
    values, indices = logits.max(1)
    return torch.stack([indices.double(), values.double()], dim=1)


def _rank(logits: torch.Tensor, tokens: torch.Tensor, count: int) -> torch.Tensor:
    """[rows, 1 + 2 * count]: the token's log-probability, the likeliest tokens, and theirs."""
    logprobs = logits.float().log_softmax(-1)
    values, indices = logprobs.topk(min(count, logprobs.shape[1]))
    return torch.cat([logprobs.gather(1, tokens[:, None]).double(), indices.double(), values.double()], dim=1)


def _read(row: list[float]) -> Sample | Exception:
    token, best_score, *ranking = row
    if not math.isfinite(best_score):
        return FloatingPointError("no token can be chosen: the logits are not finite, or the settings ban every token")
    return _ranked(int(token), ranking) if ranking else Sample(int(token))


def _ranked(token: int, ranking: list[float]) -> Sample:
    count = len(ranking) // 2
    return Sample(token, ranking[0], tuple(zip(map(int, ranking[1 : 1 + count]), ranking[1 + count :], strict=True)))
