"""Chooses the next token of every sequence in a batch, as transformers' `generate` would for each alone."""

import math
from dataclasses import replace

import numpy as np
import torch

from deployments.engine.batch import Admission
from deployments.engine.sampling.draws import MultinomialDraws, draw_by_counter
from deployments.engine.sampling.logprobs import score
from deployments.engine.sampling.params import Restriction, Sample, SamplingParams
from deployments.engine.sampling.penalties import PENALTIES
from deployments.engine.sampling.rows import Rows, SlotSettings
from deployments.engine.sampling.truncation import TRUNCATIONS, Quantile, weighted_quantile
from deployments.engine.transfer import upload


class Sampler:
    """The stages are penalties, restrictions, temperature, truncation and the draw.

    Each runs once, on all the rows that use it. A model may have more logits than its tokenizer has tokens; those
    beyond `vocab_size` are never chosen.
    """

    def __init__(self, num_slots: int, vocab_size: int, device: torch.device) -> None:
        self.quantile: Quantile = weighted_quantile  # the CPU's tuning replaces it with a kernel
        self._vocab_size = vocab_size
        self._device = device
        self._params: dict[int, SamplingParams] = {}
        self._sequence_ids: dict[int, int] = {}
        self._settings = SlotSettings(num_slots, device)
        self._penalties = [kind(num_slots, vocab_size, device) for kind in PENALTIES]
        self._multinomial = MultinomialDraws()

    def admit(self, admission: Admission) -> None:
        self._params[admission.slot] = admission.params
        self._sequence_ids[admission.slot] = admission.sequence_id
        self._settings.admit(admission.slot, admission.params)
        if admission.params.generator:
            self._multinomial.restore(admission.sequence_id, admission.params.generator)
        for penalty in self._penalties:
            penalty.admit(admission)

    def sample(
        self, logits: torch.Tensor, slots: list[int], positions: list[int], restrictions: list[Restriction | None]
    ) -> list[Sample | None]:
        """A row of logits for each slot; `positions` counts the tokens that each has generated.

        A row in which no token can be chosen gives None. If this raises, the same call can be made again.
        """
        rows = Rows(self._settings, np.array(slots))
        params = [self._params[slot] for slot in slots]
        scores = unchanged = logits[:, : self._vocab_size].float()
        penalties = [penalty for penalty in self._penalties if penalty.affects(rows)]
        if penalties or any(restrictions):
            scores = scores.clone()
            for penalty in penalties:
                penalty.apply(scores, rows)
            _restrict(scores, unchanged, restrictions)
        tokens, best = _argmax(scores)
        sampled = np.array([each.sampled for each in params])
        as_generate = np.array([each.seed_is_known for each in params]) & (self._device.type == "cpu")
        for multinomial in (False, True):
            if (mask := sampled & (as_generate == multinomial)).any():
                index, drawing = rows.select(mask)
                weights = self._weights(scores[index], drawing)
                seeds = [self._params[slot].seed for slot in drawing.slots]
                at = np.array(positions)[mask].tolist()
                if multinomial:
                    ids = [self._sequence_ids[slot] for slot in drawing.slots]
                    tokens[index] = self._multinomial.draw(weights, logits.shape[1], ids, seeds, at)
                else:
                    tokens[index] = draw_by_counter(weights, seeds, at)
        chosen = tokens.where(best.isfinite(), -1).tolist()  # the one wait for the device
        samples = _with_logprobs(logits, chosen, [each.logprobs for each in params])
        for penalty in penalties:
            penalty.record(tokens, rows)
        return samples

    def _weights(self, scores: torch.Tensor, rows: Rows) -> torch.Tensor:
        """The probabilities, with 0 for every token that a setting drops."""
        if rows.use("temperature").any():
            scores = scores / rows["temperature"].float()
        weights = scores.softmax(1)
        for name, keep in TRUNCATIONS.items():
            if (mask := rows.use(name)).any():
                index, using = rows.select(mask)
                weights[index] *= keep(weights[index], using, self.quantile)
        return weights


def _restrict(scores: torch.Tensor, unchanged: torch.Tensor, restrictions: list[Restriction | None]) -> None:
    """Works in place. `unchanged` holds the scores as they were before any penalty."""
    device = scores.device
    given = {row: each for row, each in enumerate(restrictions) if each}

    def fill(tokens: dict[int, list[int]], value: float) -> None:
        if pairs := [(row, token) for row, ids in tokens.items() for token in ids if token < scores.shape[1]]:
            scores[upload(pairs, device).unbind(1)] = value

    fill({row: each.banned for row, each in given.items()}, -math.inf)
    if forced := {row: each.forced for row, each in given.items() if each.forced is not None}:
        scores[upload(list(forced), device)] = -math.inf
        fill(forced, 0)
    if masks := {row: each.grammar_mask for row, each in given.items() if each.grammar_mask is not None}:
        index = upload(list(masks), device)
        allowed = upload(np.stack(list(masks.values()))[:, : scores.shape[1]], device)
        kept = scores[index].where(allowed, -math.inf)
        # Where the other settings ban all that the grammar allows, the grammar wins.
        nothing_left = kept.amax(1, keepdim=True) == -math.inf
        scores[index] = torch.where(nothing_left & allowed, unchanged[index], kept)


def _argmax(scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's best token and its score. NaN counts as the best."""
    if scores.device.type == "cpu":  # numpy's argmax is vectorised, and many times faster than torch's
        array = scores.numpy()
        tokens = array.argmax(1)
        return torch.from_numpy(tokens), torch.from_numpy(array[np.arange(len(array)), tokens])
    best, indices = scores.max(1)
    return indices, best


def _with_logprobs(logits: torch.Tensor, tokens: list[int], counts: list[int | None]) -> list[Sample | None]:
    samples = [Sample(token) if token >= 0 else None for token in tokens]
    if wanted := {row: count for row, count in enumerate(counts) if count is not None and samples[row]}:
        scored = score(
            logits[upload(list(wanted), logits.device)], [tokens[row] for row in wanted], max(wanted.values())
        )
        for (row, count), sample in zip(wanted.items(), scored, strict=True):
            samples[row] = replace(sample, alternatives=sample.alternatives[:count])
    return samples
