"""Drafts from a request's own text: its latest tokens occurred before, so what followed them may follow again."""

from collections.abc import Mapping
from itertools import cycle, islice

from deployments.engine.sequence import Sequence
from deployments.engine.speculation.drafter import HitRate

# How often a guess is taken to be right at first, after a match of 1, 2 to 3, 4 to 7, 8 to 15, and more tokens.
_PRIORS = (0.15, 0.35, 0.55, 0.7, 0.85)
_LONGEST_MATCH = 2 ** (len(_PRIORS) - 1)
_SEPARATOR = chr(0x10FFFF)  # ends the source; no vocabulary is this large


class NgramDrafter:
    """Also known as prompt lookup. It learns from every token whether its guess was right, drafted or not."""

    cost = 0.0

    def __init__(self) -> None:
        self._lookups: dict[Sequence, _Lookup] = {}

    def chances(self, sequence: Sequence, count: int) -> list[float]:
        if sequence not in self._lookups:
            self._lookups[sequence] = _Lookup(sequence)
        lookup = self._lookups[sequence]
        lookup.follow(sequence.tokens)
        return [lookup.hit_rate(ahead).value for ahead in range(count)] if lookup.length else []

    def guess(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        return {sequence: self._lookups[sequence].continuation(count) for sequence, count in counts.items()}

    def release(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)


class _Lookup:
    """One sequence's text, with a character for each token, so that `str.rfind` does the searching."""

    def __init__(self, sequence: Sequence) -> None:
        self.length = 0  # of the match: the text's last tokens also stand just before `_next`
        self._next = 0
        self._text = _characters(sequence.source) + _SEPARATOR + _characters(sequence.tokens)
        self._num_tokens = len(sequence.tokens)
        self._hit_rates = list(map(HitRate, _PRIORS))

    def follow(self, tokens: list[int]) -> None:
        """Reads the tokens that are new, and finds the match for their end."""
        start = len(self._text)
        self._text += _characters(tokens[self._num_tokens :])
        self._num_tokens = len(tokens)
        for character in self._text[start:]:
            if self.length:
                self.hit_rate(0).record(hit := character == self._text[self._next])
                self.length, self._next = (self.length + 1, self._next + 1) if hit else (0, 0)
        if not self.length:
            self._search()

    def hit_rate(self, ahead: int) -> HitRate:
        """Of the guess that follows this many right ones."""
        return self._hit_rates[min(self.length + ahead, _LONGEST_MATCH).bit_length() - 1]

    def continuation(self, count: int) -> list[int]:
        """One that reaches the end of the text goes on from its own start, as a repetition would."""
        following = "".join(islice(cycle(self._text[self._next : self._next + count]), count))
        return list(map(ord, following.partition(_SEPARATOR)[0]))

    def _search(self) -> None:
        """The longest match, and of those the latest. A longer one ends no later, so the text is passed only once."""
        text, end = self._text, len(self._text) - 1
        while self.length < _LONGEST_MATCH and (found := text.rfind(text[-self.length - 1 :], 0, end)) >= 0:
            self.length += 1
            self._next = end = found + self.length


def _characters(tokens: list[int]) -> str:
    return "".join(map(chr, tokens))
