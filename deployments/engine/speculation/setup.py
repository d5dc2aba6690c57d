"""Gives a model its Speculator, with what a row costs on its device."""

import logging
from dataclasses import replace
from typing import Any

from deployments.config import ModelSettings
from deployments.engine.batched import BatchedEngine
from deployments.engine.speculation.draft_model import DraftModel, DraftSpec
from deployments.engine.speculation.ngrams import NgramDrafter
from deployments.engine.speculation.speculator import MOST_ROWS, Speculator, StepCosts
from deployments.engine.tasks import num_weights
from deployments.loading.quantized.layers import QuantizedLinear

logger = logging.getLogger(__name__)

_CPU_COSTS = StepCosts(row=0.2, verifying=0.03)  # fitted to steps of 1 to 16 rows, with 16-bit weights and AVX2
_GPU_COSTS = StepCosts(row=0.01, verifying=0.15)  # estimates; a step with drafts does not overlap with the next
# In a mixture, another row reads other experts. With 4-bit weights, arithmetic limits a CPU from the first row on.
_DEAR_ROW = 0.5
_RECURRENT_VERIFYING = 0.15  # copying the state, and computing accepted tokens again after a wrong one
_LEAST_DRAFT_STEP = {False: 0.03, True: 0.1}  # however small the draft model is; on a GPU, launches take that long


def build_speculator(
    model: Any,
    settings: ModelSettings,
    draft: BatchedEngine | None,
    vocab_size: int,
    backup_slots: range | None,
    on_gpu: bool,
) -> Speculator | None:
    """`backup_slots` is for a model with recurrent layers."""
    if settings.speculation == "off" or settings.max_batch == 1:
        return None
    if backup_slots is not None and not backup_slots:
        logger.warning("Serving without speculation: no memory is left for a copy of the recurrent state")
        return None
    costs, modules = _GPU_COSTS if on_gpu else _CPU_COSTS, list(model.modules())
    has_experts = any(hasattr(each, "is_concatenated") for each in modules)  # transformers' interface for them
    if has_experts or (not on_gpu and any(isinstance(each, QuantizedLinear) for each in modules)):
        costs = replace(costs, row=_DEAR_ROW)
    if backup_slots:
        costs = replace(costs, verifying=costs.verifying + _RECURRENT_VERIFYING)
    drafter: DraftModel | NgramDrafter = NgramDrafter()
    if draft:
        drafter = DraftModel(draft.runner, describe_draft(draft, model, on_gpu), vocab_size)
    return Speculator(drafter, costs, min(settings.max_batch, MOST_ROWS), backup_slots)


def describe_draft(draft: BatchedEngine, model: Any, on_gpu: bool) -> DraftSpec:
    """`model` is the large one, or the part of it that one rank computes."""
    own = draft.runner.architecture
    cost = num_weights(own.model) / num_weights(model) + _LEAST_DRAFT_STEP[on_gpu]
    return DraftSpec(draft.scheduler, draft.max_length, own.config.vocab_size, cost)
