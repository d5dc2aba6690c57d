"""What the scheduler and the runner say to each other.

All of it is plain data that can be pickled, and none of it changes once made. A running sequence is known to the
runner only by its slot: the row that it has in the block tables, the sampler's tensors and the recurrent state.
"""

from dataclasses import dataclass, field

from deployments.engine.sampling.params import Sample, SamplingParams
from deployments.protocol import Media
from deployments.protocol.errors import ModelyardError

# In a chunk, this stands for the token that the step before is still choosing for the same slot.
PENDING_TOKEN = -1


@dataclass(frozen=True)
class PlacedMedia:
    media: Media
    positions: list[int]  # of its placeholder tokens in the prompt, ascending


@dataclass(frozen=True, kw_only=True)
class Admission:
    """A sequence takes a slot, for the first time or again after a preemption."""

    slot: int
    sequence_id: int
    tokens: list[int]  # the prompt, and whatever was generated before a preemption
    prompt_length: int
    params: SamplingParams
    source: list[int] = field(default_factory=list)  # what a text encoder reads
    media: list[PlacedMedia] = field(default_factory=list)
    adapter: int = 0  # an Adapter's id, or 0 for none; only sequences with the same one share prefixes
    num_cached: int = 0  # the tokens whose keys and values are in `cached_pages` already
    cached_pages: list[int] = field(default_factory=list)
    source_pages: list[int] = field(default_factory=list)
    snapshot: int | None = None  # the slot that holds the recurrent state after the cached tokens


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence. Prefill and decoding differ only in how many there are."""

    slot: int
    start: int  # the position of the first token
    tokens: list[int]
    new_pages: list[int]  # those that begin within this chunk
    samples: bool = False  # whether to choose the token that follows the last one
    targets: list[int] | None = None  # to score a prompt: the token that follows each, as far as the prompt goes
    snapshot: int | None = None  # the slot to copy the recurrent state to afterwards
    drafts: int = 0  # this many of its last tokens are guesses, and `samples` is about the token before them
    backup: int | None = None  # the slot to copy the recurrent state to beforehand

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def num_logits(self) -> int:
        """How many of its last tokens need logits."""
        return self.samples + self.drafts if self.targets is None else len(self.tokens)


@dataclass(frozen=True)
class Batch:
    """One step. The runner handles the fields in this order."""

    restored: dict[int, int] = field(default_factory=dict)  # by slot, the backup that its recurrent state goes back to
    released: list[int] = field(default_factory=list)  # slots
    admitted: list[Admission] = field(default_factory=list)
    encoding: list[int] = field(default_factory=list)  # slots whose encoders have yet to finish, the oldest first
    chunks: list[Chunk] = field(default_factory=list)


@dataclass(frozen=True)
class BatchResult:
    """The lists and dictionaries go by slot."""

    encoded: list[int] = field(default_factory=list)  # its encoders have finished
    samples: dict[int, list[Sample]] = field(default_factory=dict)  # its new tokens
    prompt_scores: dict[int, list[Sample]] = field(default_factory=dict)  # one for each of its chunk's targets
    errors: dict[int, ModelyardError] = field(default_factory=dict)
    step_error: ModelyardError | None = None  # no chunk was computed, and it is unknown which one is to blame
