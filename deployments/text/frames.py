"""The special tokens around a text or a pair, and the cutting of token ids to fit between them.

The tokenizers library can do both, but for two long texts it builds every combination of the pieces that it has cut
off, which takes gigabytes for a request of a few kilobytes.
"""

from dataclasses import dataclass
from typing import Any

from deployments.protocol import TokenizedText


@dataclass(frozen=True)
class Frame:
    gaps: list[list[int]]  # the special tokens before each text, and after the last
    gap_types: list[list[int]] | None = None  # this and the next: their type ids, if the tokenizer gives any
    text_types: list[int] | None = None

    @classmethod
    def of(cls, tokenizer: Any, num_texts: int, special_tokens: bool) -> "Frame":
        """Reads it off the tokenizer's result for short texts."""
        texts = ["a", "b"][:num_texts]
        encoded = tokenizer(*texts, add_special_tokens=special_tokens, return_special_tokens_mask=True)
        gaps, starts, end = [], [], 0
        for text in texts:
            starts.append(start := encoded["special_tokens_mask"].index(0, end))
            gaps.append(slice(end, start))
            end = start + len(tokenizer(text, add_special_tokens=False)["input_ids"])
        gaps.append(slice(end, None))
        ids, types = encoded["input_ids"], encoded.get("token_type_ids")
        if types is None:
            return cls([ids[gap] for gap in gaps])
        return cls([ids[gap] for gap in gaps], [types[gap] for gap in gaps], [types[start] for start in starts])

    @property
    def size(self) -> int:
        return sum(map(len, self.gaps))

    def around(self, texts: list[list[int]]) -> TokenizedText:
        types = None
        if self.gap_types and self.text_types:
            types = _interleave(self.gap_types, [[kind] * len(texts[i]) for i, kind in enumerate(self.text_types)])
        return TokenizedText(_interleave(self.gaps, texts), types, is_pair=len(texts) == 2)


def _interleave(gaps: list[list[int]], texts: list[list[int]]) -> list[int]:
    return [value for gap, text in zip(gaps, [*texts, []], strict=True) for value in (*gap, *text)]


def share_room(lengths: list[int], room: int, only_first: bool) -> list[int]:
    """How many tokens each text keeps, as in transformers. With too little room, a count is 0 or less."""
    if len(lengths) == 1:
        return [room]
    first, second = lengths
    if only_first:
        return [room - second, second]
    shorter = min(first, second, room // 2)
    return [room - shorter, shorter] if first > second else [shorter, room - shorter]


def keep(ids: list[int], count: int, *, from_end: bool) -> list[int]:
    return ids[max(0, len(ids) - count) :] if from_end else ids[:count]
