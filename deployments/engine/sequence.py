"""A sequence of tokens on its way through the engine, and the piece of it that one step computes."""

from dataclasses import dataclass, field
from typing import Any

from deployments.protocol import Media


@dataclass(frozen=True)
class PlacedMedia:
    media: Media
    positions: list[int]  # of its placeholder tokens, ascending


@dataclass(eq=False, kw_only=True)
class Sequence:
    tokens: list[int]  # what the decoder reads: the prompt, then all that was generated
    source: list[int] = field(default_factory=list)  # what an encoder reads
    media: list[PlacedMedia] = field(default_factory=list)
    scored: bool = False  # its prompt's log-probabilities are wanted, so none of the prompt may be skipped

    prompt_length: int = field(init=False)
    computed: int = 0  # tokens whose keys and values are in `pages`
    cached_tokens: int = 0  # prompt tokens that an earlier sequence had computed
    pages: list[int] = field(default_factory=list)
    source_pages: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # one for each full page, of all up to its end
    snapshot_points: set[int] = field(default_factory=set)

    prepared: bool = False  # its encoders have run
    preparation: Any = None  # what they left for its family
    state: Any = None  # recurrent state after `computed` tokens; replaced by each step, never changed in place

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def scoring(self) -> bool:
        return self.scored and not self.generated

    @property
    def shareable(self) -> bool:
        """After an encoder, every decoder token depends on the whole source, so there is no prefix to share."""
        return not self.source


@dataclass(frozen=True, slots=True)
class Chunk:
    sequence: Sequence
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def is_last(self) -> bool:
        return self.stop == len(self.sequence.tokens)

    @property
    def logit_rows(self) -> int:
        """How many of its last tokens need logits."""
        return self.size if self.sequence.scoring else int(self.is_last)
