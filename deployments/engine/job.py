"""A sequence together with who samples for it and who hears of the result."""

import logging
from dataclasses import dataclass, field
from typing import Protocol

import torch

from deployments.engine.sampling.sampler import Sample, Sampler, score
from deployments.engine.sequence import Sequence
from deployments.protocol.errors import GenerationFailed, ModelyardError, Overloaded

logger = logging.getLogger(__name__)


class Listener(Protocol):
    """Called on the engine's thread."""

    def receive(self, sample: Sample | None) -> bool:
        """Takes the next token, or None if none was asked for. True ends the job."""

    def fail(self, error: ModelyardError) -> None: ...


@dataclass(eq=False, kw_only=True)
class Job(Sequence):
    sampler: Sampler = field(init=False)
    listener: Listener = field(init=False)
    prompt_scores: list[Sample] = field(default_factory=list)  # if `scored`: of each prompt token but the first
    ended: bool = False  # any thread may set this, to cancel the job

    def score_prompt(self, logits: torch.Tensor, start: int) -> None:
        """`logits` are those of the tokens from `start` on, and each row scores the token after its own."""
        following = self.tokens[start + 1 : start + 1 + len(logits)]
        self.prompt_scores[start:] = score(logits[: len(following)], following, self.sampler.decoding.logprobs or 0)

    def advance(self, sample: Sample | Exception | None) -> None:
        try:
            if isinstance(sample, Exception):
                raise sample
            if sample is not None:
                self.tokens.append(sample.token)
            if self.listener.receive(sample):
                self.ended = True
            elif sample is not None and self.sampler.constraint:
                self.sampler.constraint.accept(sample.token)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.ended = True
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            error = Overloaded("the model ran out of memory on this request; send less, or try again")
        elif isinstance(error, FloatingPointError):
            error = GenerationFailed(str(error))
        elif not isinstance(error, ModelyardError):
            logger.error("A request failed", exc_info=error)
            error = GenerationFailed(f"the model failed on this request ({type(error).__name__}); the log has more")
        assert isinstance(error, ModelyardError)
        self.listener.fail(error)
