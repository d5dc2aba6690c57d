"""Replays decoding steps as CUDA graphs, which launch all of a step's kernels at once."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from deployments.engine import self_check
from deployments.engine.runner import Runner
from deployments.engine.step import Step

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Graph:
    inputs: dict[str, torch.Tensor]
    replay: Callable[[], torch.Tensor]  # its result lasts until the next replay of any graph


class Graphs:
    """One graph for each size of batch and of page table, both rounded up to a power of two.

    A graph is captured when it is first needed, and checked against the eager step. One failure ends the use of all.
    """

    def __init__(self, runner: Runner) -> None:
        self.failed = False
        self._runner = runner
        self._graphs: dict[tuple[int, ...], _Graph] = {}

    def __call__(self, step: Step) -> torch.Tensor:
        chunks = step.chunks
        if self.failed or not all(chunk.size == 1 == chunk.logit_rows for chunk in chunks):
            return self._runner.eager(step)
        # The spare rows repeat the last sequence, and so write the same keys to the same slot.
        spare = _rounded(len(chunks)) - len(chunks)
        padded = self._runner.step(chunks + chunks[-1:] * spare) if spare else step
        widths = {name: _rounded(each.shape[1]) for name, each in padded.tensors.items() if name.endswith("tables")}
        size = (len(padded.chunks), *widths.values())
        if graph := self._graphs.get(size):
            for name, tensor in padded.tensors.items():
                (graph.inputs[name][:, : tensor.shape[1]] if name in widths else graph.inputs[name]).copy_(tensor)
            return graph.replay()[: len(chunks)]
        logits = self._runner.eager(padded)
        try:
            self._graphs[size] = self._record(padded, widths, logits)
        except Exception as error:
            logger.warning("Decoding without CUDA graphs: %s: %s", type(error).__name__, error)
            self.failed = True
            self._graphs.clear()
            logits = self._runner.eager(padded)  # the graph may have written wrong keys
        return logits[: len(chunks)]

    def _record(self, step: Step, widths: dict[str, int], expected: torch.Tensor) -> _Graph:
        inputs = {name: tensor.clone() for name, tensor in step.tensors.items()}
        for name, width in widths.items():
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, width - inputs[name].shape[1]))
        replay = self._capture(lambda: self._runner.eager(Step(inputs, step.chunks)))
        if not self_check.agree(replay(), expected, self._runner.dtype):
            raise ArithmeticError("a graph's logits differ from those of the eager step")
        return _Graph(inputs, replay)

    @cached_property
    def _shared(self) -> tuple[torch.cuda.Stream, Any]:
        return torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def _capture(self, run: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        stream, memory = self._shared
        stream.wait_stream(torch.cuda.current_stream())
        # This warms the stream up. A model that waits for the device fails here, where that does no harm.
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(stream):
                run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory, stream=stream, capture_error_mode="thread_local"):
            logits = run()

        def replay() -> torch.Tensor:
            graph.replay()
            return logits

        return replay


def _rounded(count: int) -> int:
    return 1 << (count - 1).bit_length()
