"""Constrains one reply to a grammar, by masking the tokens that may not come next."""

import re
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from deployments.protocol.errors import InvalidRequest
from deployments.text.grammar.tokenizer import GrammarTokenizer

UNSUPPORTED = "the schema or pattern is invalid or unsupported"
MESSAGE_CHARACTERS = 500
# The parts of llguidance's messages that point into the grammar that we wrote, which the caller has never seen.
OWN_GRAMMAR = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*|<non-verbose/>", re.DOTALL)


class Constraint:
    def __init__(self, matcher: LLMatcher, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids

    @classmethod
    def compile(cls, grammar: str, tokenizer: GrammarTokenizer, eos_ids: frozenset[int]) -> Self:
        """Slow, but llguidance releases the GIL meanwhile."""
        matcher = LLMatcher(tokenizer.compiled, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise InvalidRequest(f"{UNSUPPORTED}: {_cause(matcher)}")
        constraint = cls(matcher, tokenizer.eos_token_id, eos_ids)
        constraint.allowed()  # the first mask is the slowest to compute, and detects a grammar that matches nothing
        return constraint

    def allowed(self) -> np.ndarray:
        """Which tokens may come next: bool, [vocab_size]. The EOS ids are among them only if the reply is complete."""
        complete = self._matcher.is_accepting()
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)
        mask[[token_id for token_id in self._eos_ids if token_id < self._vocab_size]] = complete
        if not complete and not mask.any():
            raise InvalidRequest(f"the reply cannot follow the schema or pattern: {_cause(self._matcher)}")
        return mask

    def accept(self, token_id: int) -> None:
        if token_id not in self._eos_ids and not self._matcher.consume_token(token_id):
            raise InvalidRequest(f"the reply cannot follow the schema or pattern: {_cause(self._matcher)}")

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocab_size, self._eos_ids)


def check_grammar(grammar: str) -> None:
    if error := LLMatcher.validate_grammar(grammar, limits=LLParserLimits(verbose_errors=False)):
        raise InvalidRequest(f"{UNSUPPORTED}: {_shorten(error)}")


def _cause(matcher: LLMatcher) -> str:
    error = matcher.get_error()
    if not error or error.startswith("NoExtension"):
        return "this model has no tokens for the text that must come next"
    return _shorten(error)


def _shorten(error: str) -> str:
    return OWN_GRAMMAR.sub("", error).strip()[:MESSAGE_CHARACTERS]
