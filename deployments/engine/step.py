"""A batch that the runner has begun, and whose results may still be on the device."""

from dataclasses import dataclass, field

import torch

from deployments.engine.batch import Batch, BatchResult, Chunk
from deployments.engine.failures import NO_TOKEN
from deployments.engine.sampling.drawn import Drawn
from deployments.engine.sampling.logprobs import Scores
from deployments.engine.sampling.plan import Plan, Tensors
from deployments.engine.transfer import Fence
from deployments.protocol.errors import GenerationFailed, ModelyardError


@dataclass(frozen=True)
class Forward:
    """What the model's forward pass leaves for the sampler."""

    chunks: list[Chunk]
    logits: torch.Tensor
    plan: Plan | None  # None if no chunk samples
    rows: list[int]  # of the logits, one for each slot of the plan
    tensors: Tensors  # the plan's arrays and those rows, on the device


@dataclass
class Step:
    batch: Batch
    # From `ModelRunner.start`. The first three are those of BatchResult.
    encoded: list[int] = field(default_factory=list)
    errors: dict[int, ModelyardError] = field(default_factory=dict)
    step_error: ModelyardError | None = None
    forward: Forward | None = None
    # From `ModelRunner.sample`.
    prompt_scores: dict[int, Scores] = field(default_factory=dict)
    sampled_slots: list[int] = field(default_factory=list)
    drawn: Drawn | None = None
    fence: Fence | None = None
    drafted: Forward | None = None  # kept only if it has the logits of drafts

    @property
    def is_routine(self) -> bool:
        """Whether the device has work, and the scheduler can make the next batch without this one's result."""
        return bool(self.fence) and not (self.encoded or self.errors or self.step_error or self.drafted)

    def wait(self) -> BatchResult:
        """The step's one wait for the device."""
        if self.step_error or not self.fence:
            return BatchResult(self.encoded, errors=self.errors, step_error=self.step_error)
        self.fence.wait()
        chosen = dict(zip(self.sampled_slots, self.drawn.read() if self.drawn else (), strict=True))
        return BatchResult(
            self.encoded,
            {slot: [sample] for slot, sample in chosen.items() if sample},
            {slot: scores.read() for slot, scores in self.prompt_scores.items()},
            self.errors | {slot: GenerationFailed(NO_TOKEN) for slot, sample in chosen.items() if not sample},
        )
