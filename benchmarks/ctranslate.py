"""CTranslate2 in float32, called in this process, with a batch for each round of clients."""

import tempfile
import time

import ctranslate2
from transformers import AutoTokenizer

from benchmarks.client import Reply, Run
from benchmarks.workloads import Body, Workload
from deployments.planning.machine import usable_cores


class CTranslate:
    def __init__(self, source: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(source)
        with tempfile.TemporaryDirectory() as folder:
            ctranslate2.converters.TransformersConverter(source).convert(folder, force=True)
            self._translator = ctranslate2.Translator(folder, compute_type="float32", intra_threads=usable_cores())
        self._batch([{"prompt": "Warm up.", "max_tokens": 4}])

    def run(self, workload: Workload, seed: int) -> Run:
        bodies, size = workload.bodies(seed), workload.clients
        started = time.perf_counter()
        replies = [
            reply for first in range(0, len(bodies), size) for reply in self._batch(bodies[first : first + size])
        ]
        return Run(replies, time.perf_counter() - started)

    def _batch(self, bodies: list[Body]) -> list[Reply]:
        """Each request leaves the batch at its own length, so none computes more than it asked for."""
        lengths = [body["max_tokens"] for body in bodies]
        results = self._translator.translate_batch(
            [self._tokenizer.convert_ids_to_tokens(self._tokenizer.encode(body["prompt"])) for body in bodies],
            beam_size=1,
            min_decoding_length=max(lengths),
            max_decoding_length=max(lengths),
            callback=lambda step: step.step + 1 >= lengths[step.batch_id],
        )
        tokens = [result.hypotheses[0] for result in results]
        if list(map(len, tokens)) != lengths:
            raise RuntimeError(f"asked for {lengths} tokens, got {list(map(len, tokens))}")
        return [Reply(self._tokenizer.convert_tokens_to_string(each), len(each)) for each in tokens]
