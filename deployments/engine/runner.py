"""Computes batches. It owns all state on the device, by slot, and knows of sequences only what a batch tells it."""

from functools import partial
from itertools import accumulate

import torch

from deployments.engine.architecture import Architecture
from deployments.engine.attention.reference import ReferenceAttention
from deployments.engine.batch import Admission, Batch, BatchResult, Chunk
from deployments.engine.executor import EagerExecutor, Executor
from deployments.engine.failures import NO_TOKEN, public_error
from deployments.engine.kv_cache.storage import CacheSpec, KVCache
from deployments.engine.sampling.logprobs import score
from deployments.engine.sampling.sampler import Sampler
from deployments.engine.step_inputs import InputBuilder, StepInputs
from deployments.engine.tasks import Task
from deployments.engine.transfer import upload
from deployments.protocol.errors import GenerationFailed, ModelyardError


class ModelRunner:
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
    ) -> None:
        """`max_pages` is that of one sequence. In each step the encoders may do the work of `step_tokens` tokens."""
        self.architecture = architecture
        self.spec = spec
        self.cache = cache
        self.executor: Executor = EagerExecutor(architecture, cache, ReferenceAttention)
        self.sampler = Sampler(num_slots, vocab_size, architecture.device)
        self._step_tokens = step_tokens
        self._inputs = InputBuilder(num_slots, max_pages, cache.page_size, architecture.device)
        self._admissions: dict[int, Admission] = {}
        self._encoders: dict[int, Task] = {}  # those that have paused part of the way through

    def execute(self, batch: Batch) -> BatchResult:
        """Raises only if the device is beyond use. After a `step_error`, only recurrent state may have changed."""
        for slot in batch.released:
            self.release(slot)
        errors = {}
        for admission in batch.admitted:
            try:
                self.admit(admission)
            except Exception as error:
                errors[admission.slot] = self._explain(error)
        result = BatchResult(errors=errors)
        self._encode([slot for slot in batch.encoding if slot not in errors], result)
        if chunks := [chunk for chunk in batch.chunks if chunk.slot not in errors]:
            try:
                logits = self.forward(chunks, self.executor)
                self._sample(chunks, logits, result)
            except Exception as error:
                return BatchResult(result.encoded, errors=errors, step_error=self._explain(error))
        return result

    def admit(self, admission: Admission) -> None:
        self._admissions[admission.slot] = admission
        self._inputs.admit(admission)
        self.cache.copy_state(admission.snapshot, admission.slot)
        self.sampler.admit(admission)

    def release(self, slot: int) -> None:
        if slot in self._encoders:  # its pages may already be another sequence's, so it must not go on to write
            self._encoders.pop(slot).cancel()
        self._admissions.pop(slot, None)
        self.architecture.release(slot)

    def inputs(self, chunks: list[Chunk]) -> StepInputs:
        return self.architecture.complete_inputs(self._inputs.build(chunks), chunks)

    def forward(self, chunks: list[Chunk], executor: Executor) -> torch.Tensor:
        """[the chunks' `num_logits` together, vocabulary]"""
        logits = executor(self.inputs(chunks)).to(self.architecture.device)
        for chunk in chunks:
            if chunk.snapshot is not None:
                self.cache.copy_state(chunk.slot, chunk.snapshot)
        return logits

    def _encode(self, slots: list[int], result: BatchResult) -> None:
        """One encoder runs at a time, which bounds their memory and lets a second user of an image find it cached."""
        budget = float(self._step_tokens)
        for slot in sorted(slots, key=lambda slot: not self.architecture.is_encoded(self._admissions[slot])):
            if slot not in self._encoders:
                self._encoders[slot] = Task(partial(self.architecture.encode, self._admissions[slot], self.cache))
            try:
                budget = self._encoders[slot].advance(budget)
                if not self._encoders[slot].dead:
                    return
                result.encoded.append(slot)
            except Exception as error:
                result.errors[slot] = self._explain(error)
            del self._encoders[slot]

    def _sample(self, chunks: list[Chunk], logits: torch.Tensor, result: BatchResult) -> None:
        sampling, rows = [], []
        for chunk, end in zip(chunks, accumulate(chunk.num_logits for chunk in chunks), strict=True):
            if chunk.targets is not None:
                own = logits[end - chunk.num_logits :][: len(chunk.targets)]
                alternatives = self._admissions[chunk.slot].params.logprobs or 0
                result.prompt_scores[chunk.slot] = score(own, chunk.targets, alternatives)
            if chunk.samples:
                sampling.append(chunk)
                rows.append(end - 1)
        if not sampling:
            return
        samples = self.sampler.sample(
            logits if len(rows) == len(logits) else logits[upload(rows, logits.device)],
            [chunk.slot for chunk in sampling],
            [chunk.stop - self._admissions[chunk.slot].prompt_length for chunk in sampling],
            [chunk.restriction for chunk in sampling],
        )
        for chunk, sample in zip(sampling, samples, strict=True):
            if sample is None:
                result.errors[chunk.slot] = GenerationFailed(NO_TOKEN)
            else:
                result.samples[chunk.slot] = [sample]

    def _explain(self, error: Exception) -> ModelyardError:
        # Some CUDA errors spoil the whole process. This then raises, which ends the engine, and Serve replaces it.
        if self.architecture.device.type == "cuda":
            torch.cuda.synchronize(self.architecture.device)
        return public_error(error)
