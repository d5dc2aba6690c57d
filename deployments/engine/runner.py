"""Computes batches. It owns all state on the device, by slot, and knows of sequences only what a batch tells it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from itertools import accumulate

import numpy as np
import torch

from deployments.engine.architecture import Architecture
from deployments.engine.attention.reference import ReferenceAttention
from deployments.engine.batch import Admission, Batch, Chunk
from deployments.engine.device_errors import explain
from deployments.engine.executor import EagerExecutor, Executor
from deployments.engine.kv_cache.storage import CacheSpec, KVCache
from deployments.engine.lora.adapter import applied
from deployments.engine.lora.backend import EmbeddingLora
from deployments.engine.sampling.logprobs import launch_scores
from deployments.engine.sampling.params import Restriction
from deployments.engine.sampling.sampler import Sampler
from deployments.engine.step import Forward, Step
from deployments.engine.step_inputs import InputBuilder, PendingTokens, StepInputs
from deployments.engine.tasks import Task
from deployments.engine.transfer import Fence, upload_together


class ModelRunner:
    """A step is `start`, `sample` and `Step.wait`. Only the last waits for the device.

    They raise only if the device is beyond use. After a `step_error`, only recurrent state may have changed.
    """

    def __init__(
        self,
        architecture: Architecture,
        spec: CacheSpec,
        cache: KVCache,
        *,
        num_slots: int,
        max_pages: int,
        vocab_size: int,
        step_tokens: int,
        sampler: type[Sampler] = Sampler,
    ) -> None:
        """`max_pages` is that of one sequence. In each step the encoders may do the work of `step_tokens` tokens."""
        self.architecture = architecture
        self.spec = spec
        self.cache = cache
        self.executor: Executor = EagerExecutor(architecture, cache, ReferenceAttention)
        self.sampler = sampler(num_slots, vocab_size, architecture.device)
        self.max_pages = max_pages
        self._step_tokens = step_tokens
        self._inputs = InputBuilder(num_slots, max_pages, cache.page_size, architecture.device)
        self._admissions: dict[int, Admission] = {}
        self._encoders: dict[int, Task] = {}  # those that have paused part of the way through
        self.pending: PendingTokens | None = None

    def start(self, batch: Batch) -> Step:
        """Queues the forward pass. The step before must have had its `sample`, but need not be over."""
        step = Step(batch)
        for slot, backup in batch.restored.items():
            self.cache.copy_state(backup, slot)
        for slot in batch.released:
            self.release(slot)
        for admission in batch.admitted:
            try:
                self.admit(admission)
            except Exception as error:
                step.errors[admission.slot] = explain(error, self.architecture.devices)
        self._encode([slot for slot in batch.encoding if slot not in step.errors], step)
        if chunks := [chunk for chunk in batch.chunks if chunk.slot not in step.errors]:
            try:
                step.forward = self._forward(chunks)
            except Exception as error:
                step.step_error = explain(error, self.architecture.devices)
        return step

    def advance(self, step: Step, verification: Batch) -> Step:
        """Takes the place of `start` for chunks whose draft was right: their next logits are among those of `step`."""
        assert step.drafted and step.drafted.plan
        forward, before = step.drafted, step.drafted.plan
        slots = [chunk.slot for chunk in verification.chunks]
        places = list(map(before.slots.index, slots))
        plan = self.sampler.plan(slots, [before.positions[place] + 1 for place in places])
        rows = [forward.rows[place] + 1 for place in places]
        tensors = upload_together(plan.arrays | {"sampled_rows": np.array(rows)}, self.architecture.device)
        return Step(verification, forward=Forward(verification.chunks, forward.logits, plan, rows, tensors))

    def sample(self, step: Step, restrictions: Mapping[int, Restriction]) -> None:
        """Queues the choice of the step's tokens. The restrictions go by slot."""
        forward, step.forward = step.forward, None  # so that the logits are freed before the next step needs room
        if forward:
            try:
                self._sample(forward, restrictions, step)
                step.fence = Fence(self.architecture.device)
                step.drafted = forward if any(chunk.drafts for chunk in forward.chunks) else None
            except Exception as error:
                step.step_error = explain(error, self.architecture.devices)

    def skip_sampling(self, step: Step) -> None:
        """Takes the place of `sample` where another rank chooses the tokens, and sends them to `pending`."""
        if step.forward and (plan := step.forward.plan):
            self._expect(torch.empty(len(plan.slots), dtype=torch.int64, device=self.architecture.device), plan.slots)

    def admit(self, admission: Admission) -> None:
        self._admissions[admission.slot] = admission
        self._inputs.admit(admission, admission.adapter and self.architecture.adapters.index(admission.adapter))
        self.cache.copy_state(admission.snapshot, admission.slot)
        self.sampler.admit(admission)

    def release(self, slot: int) -> None:
        if slot in self._encoders:  # its pages may already be another sequence's, so it must not go on to write
            self._encoders.pop(slot).cancel()
        self._admissions.pop(slot, None)
        self.architecture.release(slot)

    def inputs(self, chunks: list[Chunk], extras: Mapping[str, np.ndarray] | None = None) -> StepInputs:
        arrays = {**self.architecture.input_arrays(chunks), **(extras or {})}
        inputs = self._inputs.build(chunks, arrays, self.pending)
        with EmbeddingLora(self.architecture, inputs).applied():
            return self.architecture.complete_inputs(inputs, chunks)

    def adapted(self, admission: Admission) -> AbstractContextManager[None]:
        """Applies the sequence's adapter outside a step, as its encoders need."""
        return applied(self.architecture.adapters.get(admission.adapter) if admission.adapter else None)

    def _forward(self, chunks: list[Chunk]) -> Forward:
        plan, extras = None, {}
        if sampling := [chunk for chunk in chunks if chunk.samples]:
            generated = [each.stop - each.drafts - self._admissions[each.slot].prompt_length for each in sampling]
            plan = self.sampler.plan([chunk.slot for chunk in sampling], generated)
            extras = dict(plan.arrays)
        ends = list(accumulate(chunk.num_logits for chunk in chunks))
        rows = [end - 1 - chunk.drafts for chunk, end in zip(chunks, ends, strict=True) if chunk.samples]
        if rows and len(rows) < ends[-1]:  # the other logits score prompts or follow drafts
            extras["sampled_rows"] = np.array(rows)
        inputs = self.inputs(chunks, extras)
        for chunk in chunks:
            if chunk.backup is not None:
                self.cache.copy_state(chunk.slot, chunk.backup)
        logits = self.executor(inputs).to(self.architecture.device)
        for chunk in chunks:
            if chunk.snapshot is not None:
                self.cache.copy_state(chunk.slot, chunk.snapshot)
        return Forward(chunks, logits, plan, rows, inputs.extras)

    def _encode(self, slots: list[int], step: Step) -> None:
        """One encoder runs at a time, which bounds their memory and lets a second user of an image find it cached."""
        budget = float(self._step_tokens)
        for slot in sorted(slots, key=lambda slot: not self.architecture.is_encoded(self._admissions[slot])):
            if slot not in self._encoders:
                self._encoders[slot] = Task(partial(self.architecture.encode, self._admissions[slot], self.cache))
            try:
                with self.adapted(self._admissions[slot]):
                    budget = self._encoders[slot].advance(budget)
                if not self._encoders[slot].dead:
                    return
                step.encoded.append(slot)
            except Exception as error:
                step.errors[slot] = explain(error, self.architecture.devices)
            del self._encoders[slot]

    def _sample(self, forward: Forward, restrictions: Mapping[int, Restriction], step: Step) -> None:
        chunks, logits, plan = forward.chunks, forward.logits, forward.plan
        for chunk, end in zip(chunks, accumulate(chunk.num_logits for chunk in chunks), strict=True):
            if chunk.targets is not None:
                own = logits[end - chunk.num_logits :][: len(chunk.targets)]
                alternatives = self._admissions[chunk.slot].params.logprobs or 0
                step.prompt_scores[chunk.slot] = launch_scores(own, chunk.targets, alternatives)
        if plan:
            logits = logits[forward.tensors.get("sampled_rows", slice(None))]
            step.drawn = self.sampler.launch(logits, plan, forward.tensors, list(map(restrictions.get, plan.slots)))
            step.sampled_slots = plan.slots
            self._expect(step.drawn.tokens, plan.slots)

    def _expect(self, tokens: torch.Tensor, slots: list[int]) -> None:
        self.pending = PendingTokens(tokens, {slot: row for row, slot in enumerate(slots)})
