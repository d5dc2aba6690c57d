"""A few packed steps on made-up tokens, which prove an executor right before any request depends on it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from deployments.engine.architecture import Architecture
from deployments.engine.attention.probe import SpecProbe
from deployments.engine.batch import Admission, Chunk
from deployments.engine.executor import Executor
from deployments.engine.failures import Unbatchable
from deployments.engine.kv_cache.storage import CacheSpec
from deployments.engine.runner import ModelRunner
from deployments.engine.sampling.params import SamplingParams
from deployments.engine.step_inputs import InputBuilder, StepInputs

# The first slots and pages belong to the check, so that it can run while requests hold the others.
RESERVED_SLOTS = 2
LENGTH = 20
# Each step's chunks as (slot, start, stop): a prompt in parts, a late arrival, shared decoding, decoding alone.
_STEPS = (
    [(0, 0, 9)],
    [(0, 9, 17), (1, 0, 6)],
    [(0, 17, 18), (1, 6, 19)],
    [(0, 18, 19), (1, 19, 20)],
    [(0, 19, 20)],
)


def reserved_pages(page_size: int) -> int:
    return 2 * RESERVED_SLOTS * -(-LENGTH // page_size)  # for each slot, its sequence and its source


def probe_cache_spec(architecture: Architecture) -> CacheSpec:
    """Runs one token with no cache, to see what each layer stores, and on which device."""
    admission = _admissions(architecture, LENGTH)[0]
    builder = InputBuilder(1, 1, LENGTH, architecture.device)
    builder.admit(admission)
    chunks = [_chunk(admission, 0, 1, LENGTH)]
    inputs = architecture.complete_inputs(builder.build(chunks), chunks)
    architecture.forward(inputs, probe := SpecProbe(inputs))
    if not probe.spec.attention:
        raise Unbatchable("it does not use transformers' attention interface")
    return probe.spec


def example_inputs(runner: ModelRunner) -> StepInputs:
    with _admitted(runner) as admissions:
        return runner.inputs([_chunk(admissions[0], 0, 1, runner.cache.page_size)])


def packed_logits(runner: ModelRunner, executor: Executor) -> torch.Tensor:
    """The logits of all tokens of both sequences, from packed steps."""
    logits: list[list[torch.Tensor]] = [[], []]
    with _admitted(runner) as admissions:
        for admission in admissions:
            runner.architecture.encode(admission, runner.cache)
        for step in _STEPS:
            chunks = [_chunk(admissions[slot], start, stop, runner.cache.page_size) for slot, start, stop in step]
            rows = runner.forward(chunks, executor).clone().split([chunk.num_logits for chunk in chunks])
            for chunk, part in zip(chunks, rows, strict=True):
                logits[chunk.slot].append(part)
    return torch.cat(logits[0] + logits[1])


def reference_logits(architecture: Architecture) -> torch.Tensor:
    """The same logits from transformers' own forward pass."""
    admissions = _admissions(architecture, LENGTH)
    return torch.cat([architecture.reference_logits(each.tokens, each.source) for each in admissions])


def agree(logits: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    logits, expected = (each.float() - each.float().mean(-1, keepdim=True) for each in (logits, expected))
    errors = (logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    if dtype == torch.float32:
        return bool(errors.max() < 1e-3)
    # Rounding in 16 bits can send a token to another expert, so single rows may stray further.
    return bool(errors.median() < 0.05 and errors.max() < 0.5)


@contextmanager
def _admitted(runner: ModelRunner) -> Iterator[list[Admission]]:
    admissions = _admissions(runner.architecture, runner.cache.page_size)
    try:
        for admission in admissions:
            runner.admit(admission)
        yield admissions
    finally:
        for admission in admissions:
            runner.release(admission.slot)


def _admissions(architecture: Architecture, page_size: int) -> list[Admission]:
    rng = random.Random(0)
    # Low ids are ordinary text in most vocabularies; the placeholders of media sit at the far end.
    ordinary = range(5, min(architecture.config.vocab_size // 2, 2000))
    has_source = architecture.model.config.is_encoder_decoder
    return [
        Admission(
            slot=slot,
            sequence_id=-1,
            tokens=rng.choices(ordinary, k=LENGTH),
            prompt_length=LENGTH,
            params=SamplingParams(max_new_tokens=0),
            source=rng.choices(ordinary, k=LENGTH - slot) if has_source else [],
            source_pages=_pages(RESERVED_SLOTS + slot, page_size) if has_source else [],
        )
        for slot in range(RESERVED_SLOTS)
    ]


def _chunk(admission: Admission, start: int, stop: int, page_size: int) -> Chunk:
    new_pages = _pages(admission.slot, page_size)[-(-start // page_size) : -(-stop // page_size)]
    tokens = admission.tokens
    return Chunk(admission.slot, start, tokens[start:stop], new_pages, targets=tokens[start + 1 : stop + 1])


def _pages(index: int, page_size: int) -> list[int]:
    count = -(-LENGTH // page_size)
    return list(range(index * count, (index + 1) * count))
