"""Replays decoding steps as CUDA graphs, which launch all of a step's kernels at once."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from deployments.engine import self_check
from deployments.engine.executor import EagerExecutor
from deployments.engine.step_inputs import TOKEN_AXES, StepInputs

logger = logging.getLogger(__name__)

_TABLES = ("block_tables", "source_tables")


@dataclass(frozen=True)
class _Graph:
    inputs: dict[str, torch.Tensor]
    replay: Callable[[], torch.Tensor]  # its result lasts until the next replay of any graph


class GraphExecutor:
    """One graph for each size of batch and of block table, both rounded up to a power of two.

    A graph is captured when it is first needed, and checked against the eager step. One failure ends the use of all.
    """

    def __init__(self, eager: EagerExecutor) -> None:
        self.backend = eager.backend
        self.failed = False
        self._eager = eager
        self._graphs: dict[tuple[int, ...], _Graph] = {}

    @staticmethod
    def unsupported(eager: EagerExecutor) -> str | None:
        if eager.cache.is_recurrent:
            return "a padded batch would advance a sequence's recurrent state more than once"
        if len({parameter.device for parameter in eager.architecture.model.parameters()}) > 1:
            return "the model lies on several cards"
        return None

    def __call__(self, inputs: StepInputs) -> torch.Tensor:
        count = len(inputs.slots)
        if self.failed or not inputs.num_tokens == len(inputs.logit_rows) == count:
            return self._eager(inputs)
        padded = _padded(inputs)
        tensors = padded.tensors()
        size = (len(padded.slots), *(tensors[name].shape[1] for name in _TABLES if name in tensors))
        if graph := self._graphs.get(size):
            for name, tensor in tensors.items():
                graph.inputs[name].copy_(tensor)
            return graph.replay()[:count]
        logits = self._eager(padded)
        try:
            self._graphs[size] = self._record(padded, logits)
        except Exception as error:
            logger.warning("Decoding without CUDA graphs: %s: %s", type(error).__name__, error)
            self.failed = True
            self._graphs.clear()
            logits = self._eager(padded)  # the graph may have written wrong keys
        return logits[:count]

    def _record(self, inputs: StepInputs, expected: torch.Tensor) -> _Graph:
        replay = self._capture(lambda: self._eager(inputs))
        if not self_check.agree(replay(), expected, self._eager.architecture.dtype):
            raise ArithmeticError("a graph's logits differ from those of the eager step")
        return _Graph(inputs.tensors(), replay)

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


def _padded(inputs: StepInputs) -> StepInputs:
    """A copy of a decoding step's inputs. The spare rows repeat the last sequence, and so store the same keys again."""
    count, device = len(inputs.slots), inputs.slots.device
    rows = torch.arange(_rounded(count), device=device)
    repeated = rows.clamp(max=count - 1)
    tensors: dict[str, Any] = {"logit_rows": rows}
    tensors["query_starts"] = torch.arange(len(rows) + 1, dtype=torch.int32, device=device)
    for name, tensor in inputs.tensors().items():
        if name in _TABLES:
            tensor = torch.nn.functional.pad(tensor, (0, _rounded(tensor.shape[1]) - tensor.shape[1]))
        if name not in tensors:
            tensors[name] = tensor.index_select(TOKEN_AXES.get(name, 0), repeated)
    return replace(inputs, **tensors)


def _rounded(count: int) -> int:
    return 1 << (count - 1).bit_length()
