"""A few packed steps on made-up tokens, which prove an executor right before any request depends on it."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from deployments.engine.architecture import Architecture
from deployments.engine.attention.probe import SpecProbe
from deployments.engine.batch import Admission, Chunk
from deployments.engine.failures import Unbatchable
from deployments.engine.kv_cache.storage import CacheSpec
from deployments.engine.lora.adapter import Adapter, applied
from deployments.engine.lora.probe import probe_adapter
from deployments.engine.runner import ModelRunner
from deployments.engine.sampling.params import SamplingParams
from deployments.engine.step_inputs import InputBuilder, StepInputs
from deployments.loading.quantized.rounding import rounds_inputs

# No request gets the first slots and pages. Two slots are the check's, so that it can run while requests hold others.
# The third, and the first page, take what the padding rows of a CUDA graph write.
PADDING_SLOT, PADDING_PAGE = 2, 0
RESERVED_SLOTS = 3

_NEAREST_EDGE, _FARTHEST_EDGE = 12, 512  # of a page, for the check to cross it
_PAST_EDGE = 8  # tokens
# In 16 bits, or with quantized activations, the error may be this many times that which one more rounding of the
# embeddings causes, within bounds.
_NOISE_FACTOR = 6
_LEAST_TOLERANCE, _GREATEST_TOLERANCE = 0.05, 0.3


class SelfCheck:
    """Two sequences on interleaved pages: a prompt in parts, a late arrival, shared and lone decoding, and a draft.

    One crosses the edge of a page as it decodes, and the other within a chunk of its prompt.
    """

    def __init__(
        self, architecture: Architecture, page_size: int, tokens: int = 1, adapter: Adapter | None = None
    ) -> None:
        """The sequences reach the first edge of a page at or after this many `tokens`. The first has the `adapter`."""
        self._architecture = architecture
        self._page_size = page_size
        self._tokens = tokens
        self._is_exact = architecture.dtype == torch.float32 and not rounds_inputs(architecture.model)
        self._adapter = adapter
        edge = min(-(-tokens // page_size) * page_size, _FARTHEST_EDGE, (architecture.max_length or 2**31) - _PAST_EDGE)
        edge = max(edge, _NEAREST_EDGE)
        length = edge + _PAST_EDGE
        self.reserved_pages = 1 + 4 * -(-length // page_size)  # for padding, two sequences and their two sources
        self._admissions = [self._admission(slot, length) for slot in range(2)]
        spans = (
            [(0, 0, edge - 9)],
            [(0, edge - 9, edge - 1), (1, 0, edge - 6)],
            [(0, edge - 1, edge), (1, edge - 6, edge + 5)],
            [(0, edge, edge + 1), (1, edge + 5, edge + 6)],
            [(1, edge + 6, edge + 7), (0, edge + 1, edge + 3)],
            [(0, edge + 3, edge + 4)],
        )
        self._steps = [[self._chunk(*span) for span in step] for step in spans]
        # For each row of logits, its chunk and its position.
        self._rows = [
            (chunk, position)
            for step in self._steps
            for chunk in step
            for position in range(chunk.stop - chunk.num_logits, chunk.stop)
        ]
        # A fault may spoil one kind of row only, so each kind is judged apart.
        self._kinds = [
            [row for row, (chunk, _) in enumerate(self._rows) if len(chunk.tokens) == 1],
            [row for row, (chunk, _) in enumerate(self._rows) if len(chunk.tokens) == 2],
            [row for row, (chunk, at) in enumerate(self._rows) if len(chunk.tokens) > 2 and at < edge],
            [row for row, (chunk, at) in enumerate(self._rows) if len(chunk.tokens) > 2 and at >= edge],
        ]
        self._reference: tuple[torch.Tensor, float] | None = None

    def with_adapter(self) -> "SelfCheck":
        """The same check with a made-up adapter, which stays in the architecture's store."""
        self._architecture.adapters.add(adapter := probe_adapter(self._architecture))
        return SelfCheck(self._architecture, self._page_size, self._tokens, adapter)

    def probe_cache_spec(self) -> CacheSpec:
        """Runs one token with no cache, to see what each layer stores, and on which device."""
        architecture, chunks = self._architecture, [self._chunk(0, 0, 1)]
        builder = InputBuilder(1, self.reserved_pages, self._page_size, architecture.device)
        builder.admit(self._admissions[0])
        inputs = architecture.complete_inputs(builder.build(chunks, architecture.input_arrays(chunks)), chunks)
        architecture.forward(inputs, probe := SpecProbe(inputs))
        if not probe.spec.attention:
            raise Unbatchable("it does not use transformers' attention interface")
        return probe.spec

    def example_inputs(self, runner: ModelRunner) -> StepInputs:
        """Those of a step of one token."""
        with self._admitted(runner):
            return runner.inputs([self._chunk(0, 0, 1)])

    def packed_logits(self, runner: ModelRunner, executor: Callable[[StepInputs], torch.Tensor]) -> torch.Tensor:
        for pages in (*runner.cache.keys.values(), *runner.cache.values.values()):
            # Or the keys of an earlier check would stand in for those that this executor fails to write.
            pages[PADDING_PAGE + 1 : self.reserved_pages].fill_(torch.nan)
        with self._admitted(runner):
            for admission in self._admissions:
                with runner.adapted(admission):
                    runner.architecture.encode(admission, runner.cache)
            return torch.cat([executor(runner.inputs(chunks)).clone() for chunks in self._steps])

    def verify(self, runner: ModelRunner, executor: Callable[[StepInputs], torch.Tensor]) -> None:
        """Raises ArithmeticError unless the executor gives the logits of transformers' own forward pass."""
        if (share := self.share_of_tolerance(self.packed_logits(runner, executor))) >= 1:
            raise ArithmeticError(f"its logits differ from the model's own, by {share:.2g} times the tolerance")

    def share_of_tolerance(self, logits: torch.Tensor) -> float:
        """How far the logits of `packed_logits` are off. From 1 on, they are wrong."""
        self._reference = self._reference or self._measure_reference()
        expected, tolerance = self._reference
        errors = _relative_errors(logits, expected)
        if self._is_exact:
            return float(errors.max()) / tolerance
        # Rounding in 16 bits can send a token to another expert, so single rows may stray much further.
        worst = float(errors.max()) / max(0.5, 3 * tolerance)
        return max(worst, *(float(errors[rows].median()) / tolerance for rows in self._kinds))

    def _measure_reference(self) -> tuple[torch.Tensor, float]:
        """The expected logits, and the relative error to allow. Some models magnify rounding far more than others."""
        expected = self._reference_logits()
        if self._is_exact:
            return expected, 1e-3
        with ExitStack() as hooks:
            for module in self._architecture.model.modules():
                if isinstance(module, torch.nn.Embedding):
                    hooks.enter_context(module.register_forward_hook(_round_differently))
            noise = float(_relative_errors(self._reference_logits(), expected).median())
        return expected, min(max(_NOISE_FACTOR * noise, _LEAST_TOLERANCE), _GREATEST_TOLERANCE)

    def _reference_logits(self) -> torch.Tensor:
        logits = []
        for admission in self._admissions:
            with applied(self._adapter if admission.adapter else None):
                logits.append(self._architecture.reference_logits(admission.tokens, admission.source))
        return torch.stack([logits[chunk.slot][position] for chunk, position in self._rows])

    @contextmanager
    def _admitted(self, runner: ModelRunner) -> Iterator[None]:
        try:
            for admission in self._admissions:
                runner.admit(admission)
            yield
        finally:
            for admission in self._admissions:
                runner.release(admission.slot)

    def _admission(self, slot: int, length: int) -> Admission:
        rng = random.Random(slot)
        # Low ids are ordinary text in most vocabularies; the placeholders of media sit at the far end.
        ordinary = range(5, min(self._architecture.config.vocab_size // 2, 2000))
        has_source = self._architecture.model.config.is_encoder_decoder
        return Admission(
            slot=slot,
            sequence_id=-1,
            tokens=rng.choices(ordinary, k=length),
            prompt_length=length,
            params=SamplingParams(max_new_tokens=0),
            source=rng.choices(ordinary, k=length - slot) if has_source else [],
            adapter=self._adapter.id if self._adapter and slot == 0 else 0,
            source_pages=self._pages(2 + slot) if has_source else [],
        )

    def _chunk(self, slot: int, start: int, stop: int) -> Chunk:
        """A sequence's first chunk asks for the logits of its last token only, and the others for all."""
        tokens, size = self._admissions[slot].tokens, self._page_size
        new_pages = self._pages(slot)[-(-start // size) : -(-stop // size)]
        targets = tokens[start + 1 : stop + 1] if start else None
        return Chunk(slot, start, tokens[start:stop], new_pages, samples=True, targets=targets)

    def _pages(self, owner: int) -> list[int]:
        return list(range(self.reserved_pages - 1 - owner, PADDING_PAGE, -4))


def _relative_errors(logits: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """For each row; infinite where it is not a number. Adding a constant to a row changes nothing."""
    logits, expected = (each.float().cpu() for each in (logits, expected))
    logits, expected = (each - each.mean(-1, keepdim=True) for each in (logits, expected))
    return ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(torch.inf)


def _round_differently(_: torch.nn.Module, __: Any, embeddings: torch.Tensor) -> torch.Tensor:
    """Moves every other feature by one or two units in the last of 16 bits."""
    moved = embeddings.clone()
    moved[..., ::2] *= 1 + torch.finfo(moved.dtype if moved.itemsize == 2 else torch.bfloat16).eps
    return moved
