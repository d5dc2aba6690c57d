"""Gives a model its Speculator, with what a row costs on its device."""

from dataclasses import replace
from typing import Any

from deployments.config import ModelSettings
from deployments.engine.batched import BatchedEngine
from deployments.engine.kv_cache.storage import CacheSpec
from deployments.engine.speculation.draft_model import DraftModel
from deployments.engine.speculation.ngrams import NgramDrafter
from deployments.engine.speculation.speculator import MOST_ROWS, Speculator, StepCosts
from deployments.engine.tasks import num_weights
from deployments.loading.quantized.layers import QuantizedLinear

_CPU_COSTS = StepCosts(row=0.13, verifying=0.02)
_GPU_COSTS = StepCosts(row=0.01, verifying=0.15)  # such a step does not overlap with the next
# In a mixture, another row reads other experts. With 4-bit weights, arithmetic limits a CPU from the first row on.
_DEAR_ROW = 0.3
_RECURRENT_VERIFYING = 0.15  # copying the state, and computing accepted tokens again after a wrong one
_LEAST_DRAFT_STEP = {False: 0.03, True: 0.1}  # however small the draft model is; on a GPU, launches take that long
_BACKUP_SLOTS = 4


def num_backup_slots(spec: CacheSpec, settings: ModelSettings) -> int:
    return min(_BACKUP_SLOTS, settings.max_batch // 2) if spec.slot_bytes and settings.speculation != "off" else 0


def build_speculator(
    model: Any, settings: ModelSettings, draft: BatchedEngine | None, vocab_size: int, backup_slots: range, on_gpu: bool
) -> Speculator | None:
    if settings.speculation == "off":
        return None
    costs, modules = _GPU_COSTS if on_gpu else _CPU_COSTS, list(model.modules())
    has_experts = any(hasattr(each, "is_concatenated") for each in modules)  # transformers' interface for them
    if has_experts or (not on_gpu and any(isinstance(each, QuantizedLinear) for each in modules)):
        costs = replace(costs, row=_DEAR_ROW)
    if backup_slots:
        costs = replace(costs, verifying=costs.verifying + _RECURRENT_VERIFYING)
    drafter: DraftModel | NgramDrafter = NgramDrafter()
    if draft:
        share = num_weights(draft.runner.architecture.model) / num_weights(model)
        drafter = DraftModel(draft, share + _LEAST_DRAFT_STEP[on_gpu], vocab_size)
    return Speculator(drafter, costs, min(settings.max_batch, MOST_ROWS), backup_slots or None)
