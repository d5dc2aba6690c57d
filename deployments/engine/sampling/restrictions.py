"""The settings that ban or force tokens depending on a sequence's history, and grammars.

They are worked out on the host, where the history is, so the runner receives only the few ids that they name.
"""

from array import array
from collections import defaultdict
from typing import Protocol

import numpy as np

from deployments.engine.sampling.params import Restriction, SamplingParams
from deployments.protocol.parameters import token_ids


class Constraint(Protocol):
    """A grammar, part of the way through one reply."""

    def allowed(self) -> np.ndarray: ...

    def accept(self, token_id: int) -> None: ...


class Restrictor:
    """Follows one sequence. Each setting means what it does in transformers' `generate`."""

    def __init__(
        self, params: SamplingParams, prompt: list[int], source: list[int], constraint: Constraint | None
    ) -> None:
        stated = params.stated
        self._params = params
        self._constraint = constraint
        self._prompt_length = len(prompt)
        self._history = array("i", prompt)
        self._source = array("i", source or prompt)
        self._min_length = stated.min_length or 0
        if stated.min_new_tokens is not None:
            self._min_length = len(prompt) + stated.min_new_tokens
        self._word_endings: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for *beginning, last in params.bad_words:
            if beginning:  # a word of one token is banned everywhere, by penalties.py
                self._word_endings[tuple(beginning)].append(last)
        self._word_lengths = set(map(len, self._word_endings))

    def accept(self, token: int) -> None:
        self._history.append(token)
        if self._constraint:
            self._constraint.accept(token)

    def restriction(self) -> Restriction | None:
        """On the next token; None if there is none."""
        stated, length = self._params.stated, len(self._history)
        banned = self._repeats(self._history, stated.no_repeat_ngram_size)
        banned += self._repeats(self._source, stated.encoder_no_repeat_ngram_size)
        for size in self._word_lengths:
            banned += self._word_endings.get(tuple(self._history[-size:]), ())
        if length < self._min_length:
            banned += self._params.eos_ids
        # After a decoder's lone start token, a forced first token moves the beginning on by one.
        beginning = self._prompt_length + (self._prompt_length == 1 and stated.forced_bos_token_id is not None)
        suppressed = (stated.begin_suppress_tokens or ()) if length == beginning else ()
        banned += suppressed
        forced = self._forced()
        if forced is not None:
            forced = list(set(forced).difference(suppressed, stated.suppress_tokens or ()))
        mask = self._constraint.allowed() if self._constraint else None
        return Restriction(banned, forced, mask) if banned or forced is not None or mask is not None else None

    def _forced(self) -> list[int] | None:
        stated, length = self._params.stated, len(self._history)
        if stated.forced_eos_token_id is not None and length == self._prompt_length + self._params.max_new_tokens - 1:
            return token_ids(stated.forced_eos_token_id)
        return [stated.forced_bos_token_id] if stated.forced_bos_token_id is not None and length == 1 else None

    def _repeats(self, text: "array[int]", size: int | None) -> list[int]:
        """The tokens that would complete an n-gram of this size which occurs in `text`."""
        if not size or len(self._history) < size - 1:
            return []
        tokens = np.array(text)
        ends = np.arange(size - 1, len(tokens))
        for back in range(1, size):
            ends = ends[tokens[ends - back] == self._history[-back]]
        return np.unique(tokens[ends]).tolist()
