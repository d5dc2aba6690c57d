"""A short rehearsal that proves a way of running steps right before any request depends on it."""

import random

import torch

from deployments.engine.runner import Runner
from deployments.engine.sequence import Chunk, Sequence

_LENGTH = 20
# Each step's chunks as (sequence, start, stop): a prompt in parts, a late arrival, shared decoding, decoding alone.
_STEPS = (
    [(0, 0, 9)],
    [(0, 9, 17), (1, 0, 6)],
    [(0, 17, 18), (1, 6, 19)],
    [(0, 18, 19), (1, 19, 20)],
    [(0, 19, 20)],
)


def reserved_pages(page_size: int) -> int:
    """The pool's first pages belong to the rehearsal, so it can run while requests hold the others."""
    return 4 * -(-_LENGTH // page_size)


def sample_sequences(runner: Runner, page_size: int) -> list[Sequence]:
    """Two sequences on the reserved pages."""
    rng, share = random.Random(0), reserved_pages(page_size) // 4
    # Low ids are ordinary text in most vocabularies; the placeholders of media sit at the far end.
    ordinary = range(5, min(runner.config.vocab_size // 2, 2000))
    sequences: list[Sequence] = []
    for first in (0, 2 * share):
        sequence = runner.sequence(rng.choices(ordinary, k=_LENGTH - len(sequences)))
        sequence.tokens += rng.choices(ordinary, k=_LENGTH - len(sequence.tokens))
        sequence.scored, sequence.prompt_length = True, _LENGTH
        sequence.pages = list(range(first, first + share))
        sequence.source_pages = list(range(first + share, first + 2 * share))
        sequences.append(sequence)
    return sequences


def packed_logits(runner: Runner) -> torch.Tensor:
    """The logits of all tokens of both sequences, from packed steps."""
    sequences = sample_sequences(runner, runner.pool.page_size)
    for sequence in sequences:
        runner.prepare(sequence)
    logits: list[list[torch.Tensor]] = [[], []]
    for step in _STEPS:
        rows = runner.run([Chunk(sequences[index], start, stop) for index, start, stop in step]).clone()
        for (index, _, _), part in zip(step, rows.split([stop - start for _, start, stop in step]), strict=True):
            logits[index].append(part)
    return torch.cat(logits[0] + logits[1])


def reference(runner: Runner) -> torch.Tensor:
    return torch.cat([runner.reference(sequence) for sequence in sample_sequences(runner, runner.pool.page_size)])


def agree(logits: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    logits, expected = (each.float() - each.float().mean(-1, keepdim=True) for each in (logits, expected))
    errors = (logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    if dtype == torch.float32:
        return bool(errors.max() < 1e-3)
    # Rounding in 16 bits can send a token to another expert, so single rows may stray further.
    return bool(errors.median() < 0.05 and errors.max() < 0.5)
