"""The plain data that goes into the sampler and comes out of it."""

from dataclasses import dataclass, field

import numpy as np

from deployments.protocol.parameters import Parameters

# Beam search runs in transformers' `generate`, which does not know these settings.
NOT_WITH_BEAMS = ("frequency_penalty", "presence_penalty", "ignore_eos")


@dataclass(frozen=True)
class GeneratorState:
    """torch's random generator after it has drawn `position` tokens, each among `width` logits."""

    position: int
    width: int
    state: bytes = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one sequence is decoded, with every default resolved."""

    max_new_tokens: int
    stated: Parameters = field(default_factory=Parameters)  # the request's, over `defaults`, over the checkpoint's
    sampled: bool = False  # whether tokens are drawn at random
    seed: int = 0
    seed_is_known: bool = False  # to the caller, who may then compare the text with that of `generate`
    generator: GeneratorState | None = None  # of a resumed sequence, so that the engine need not repeat its draws
    eos_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many alternatives to list; None computes no log-probabilities

    @property
    def num_beams(self) -> int:
        return self.stated.num_beams or 1

    @property
    def bad_words(self) -> list[list[int]]:
        """As in `generate`, an end token alone cannot be banned this way."""
        words = self.stated.bad_words_ids or ()
        return [list(word) for word in words if len(word) > 1 or word[0] not in self.eos_ids]


@dataclass(frozen=True, slots=True)
class Restriction:
    """Which tokens may come at one position."""

    banned: list[int]
    forced: list[int] | None = None  # these are equally likely, whatever the logits, and all others are banned
    grammar_mask: np.ndarray | None = None  # bool [vocabulary]: what the grammar allows


@dataclass(frozen=True, slots=True)
class Sample:
    """Log-probabilities are the model's own, before any penalty or temperature."""

    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()
