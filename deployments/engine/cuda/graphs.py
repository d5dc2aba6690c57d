"""Replays decoding steps as CUDA graphs, which launch all of a step's kernels at once."""

from bisect import bisect_left
from typing import Any

import numpy as np
import torch

from deployments.engine.cuda.device import Gpu, Replay
from deployments.engine.executor import Executor
from deployments.engine.self_check import PADDING_PAGE, PADDING_SLOT
from deployments.engine.speculation.speculator import LONGEST_DRAFT
from deployments.engine.step_inputs import SAME_SEQUENCE, TOKEN_AXES, StepInputs
from deployments.engine.transfer import upload

_LONGEST_CHUNK = LONGEST_DRAFT + 1  # each row reads its sequence's keys anew
_TABLES = ("block_tables", "source_tables")
_SAME_IN_EVERY_STEP = ("logit_rows", "query_starts")
# A padding row is a sequence of one token, on a slot and a page that no request has. Its other inputs are 0: since all
# such rows are alike, they choose the same experts, and add little to the weights that a step reads.
_PADDING = {"slots": PADDING_SLOT, "seq_lens": 1, "source_lens": 1} | dict.fromkeys(_TABLES, PADDING_PAGE)


def graph_sizes(max_batch: int) -> list[int]:
    """The numbers of rows to capture. A step takes the smallest that holds it."""
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, max_batch, 32))
    return [*(size for size in sizes if size < max_batch), max_batch]


class GraphExecutor:
    """One graph for each size serves every context, since its block tables are as wide as the longest.

    All graphs read the first rows of one set of inputs, and write the first rows of one tensor of logits. A short
    chunk, such as one with drafts, takes a row for each token. A step with a longer one runs eagerly, and so does one
    whose size has no graph.
    """

    def __init__(
        self, eager: Executor, example: StepInputs, max_batch: int, max_pages: int, logits: torch.Tensor | None = None
    ) -> None:
        """`example` is a step of one token. `logits` are those of another set of graphs, to share."""
        self.backend = eager.backend
        self.sizes = graph_sizes(max_batch)
        self.graphs: dict[int, Replay] = {}
        self.eager = eager
        self._inputs = {name: _buffer(name, each, max_batch, max_pages) for name, each in example.tensors().items()}
        self.logits = logits
        self._rows_in_use = 0  # all rows from here on are padding

    def __call__(self, inputs: StepInputs) -> torch.Tensor:
        return self.run(inputs, self.sizes[bisect_left(self.sizes, min(inputs.num_tokens, self.sizes[-1]))])

    def run(self, inputs: StepInputs, size: int) -> torch.Tensor:
        """With the graph of this size, if the step allows it."""
        count = inputs.num_tokens
        if size not in self.graphs or count > size or max(inputs.sizes.query_lens) > _LONGEST_CHUNK:
            return self.eager(inputs)
        self._pad_from(count)
        for name, tensor in _row_for_each_token(inputs).items():
            if name not in _SAME_IN_EVERY_STEP:
                self._inputs[name][tuple(map(slice, tensor.shape))].copy_(tensor)
        self.graphs[size]()
        assert self.logits is not None
        return self.logits[:count] if len(inputs.logit_rows) == count else self.logits[inputs.logit_rows]

    def capture(self, size: int, gpu: Gpu) -> None:
        inputs = self.padding(size)

        def step() -> None:
            logits = self.eager(inputs)
            if self.logits is None:  # in the run that comes before the first capture
                self.logits = logits.new_empty(self.sizes[-1], logits.shape[1])
            self.logits[:size].copy_(logits)

        self.graphs[size] = gpu.capture(step)

    def padding(self, size: int) -> StepInputs:
        """The inputs of a graph, made all padding, so that a step on them harms no sequence."""
        self._pad_from(0)
        tensors: dict[str, Any] = {
            name: tensor.narrow(TOKEN_AXES.get(name, 0), 0, size + (name == "query_starts"))
            for name, tensor in self._inputs.items()
        }
        return StepInputs(**tensors)

    def _pad_from(self, row: int) -> None:
        """A row left over from a larger step would write to its sequence's pages and state again."""
        if row < self._rows_in_use:
            for name in self._inputs.keys() - _SAME_IN_EVERY_STEP:
                stale = self._inputs[name].narrow(TOKEN_AXES.get(name, 0), row, self._rows_in_use - row)
                stale.fill_(_PADDING.get(name, 0))
        self._rows_in_use = row


def _row_for_each_token(inputs: StepInputs) -> dict[str, torch.Tensor]:
    """The step as if each token were decoded by a sequence of its own, on its chunk's pages.

    A layer stores all keys before it attends, so a row sees those of the rows before it. Recurrent layers must take
    a chunk's rows in turn, and know the later ones by their slot.
    """
    tensors, sizes = inputs.tensors(), inputs.sizes
    if inputs.num_tokens == len(inputs.slots):
        return tensors
    chunks = np.repeat(np.arange(len(sizes.query_lens)), sizes.query_lens)
    tokens_after = np.cumsum(sizes.query_lens)[chunks] - np.arange(len(chunks)) - 1
    rows, after = upload(np.stack([chunks, tokens_after]), inputs.slots.device)
    tensors |= {name: tensors[name][rows] for name in _PADDING if name in tensors}
    tensors["seq_lens"] -= after
    tensors["slots"][1:].masked_fill_(after[:-1] > 0, SAME_SEQUENCE)
    return tensors


def _buffer(name: str, example: torch.Tensor, rows: int, max_pages: int) -> torch.Tensor:
    if name in _SAME_IN_EVERY_STEP:
        return torch.arange(rows + 1, dtype=example.dtype, device=example.device)
    shape = [1, max_pages] if name in _TABLES else list(example.shape)
    shape[TOKEN_AXES.get(name, 0)] = rows
    return example.new_full(shape, _PADDING.get(name, 0))
