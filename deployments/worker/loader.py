"""Loads a model and builds its engine."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from deployments.architectures import architecture_class
from deployments.architectures.media_inputs import media_inputs
from deployments.config import MEGABYTE, Limits, ModelSettings
from deployments.engine.architecture import Architecture
from deployments.engine.batched import BatchedEngine
from deployments.engine.cpu.weight_cache import CachedWeights, is_cacheable
from deployments.engine.cuda.device import Gpu, gpu_for
from deployments.engine.encoder_cache import EncoderCache
from deployments.engine.failures import Unbatchable
from deployments.engine.fallback import FallbackEngine
from deployments.engine.generate import GenerateEngine
from deployments.engine.interface import Engine
from deployments.engine.sequence import Sequence
from deployments.engine.startup import start_batched_engine, step_tokens
from deployments.engine.tasks import charge_for_layers
from deployments.loading.chat_template import read_chat_template
from deployments.loading.checkpoint import fetch_checkpoint
from deployments.loading.draft import check_same_vocabulary, draft_settings
from deployments.loading.lora.reader import LoraBase
from deployments.loading.model import context_length, load_model
from deployments.loading.sharding.cuts import Shard
from deployments.protocol.errors import LoadFailed
from deployments.worker.model_text import ModelText, load_text

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LoadedModel(ModelText):
    model: Any  # without its weights, if ranks hold those
    device: str
    reads_media: bool
    engine: Engine
    on_gpu: bool
    lora_base: LoraBase
    batched: BatchedEngine | None = None  # the part of `engine` that batches in this process, if there is one
    unsaved: CachedWeights | None = None  # for the tuner to save, once it has packed them
    draft: "LoadedModel | None" = None
    adapter: int = 0  # the id of the adapter whose view of the model this is


@torch.no_grad()
def load(name: str, settings: ModelSettings, limits: Limits, device: str, gpu_share: float) -> LoadedModel:
    logger.info("Loading %s on %s", name, device)
    template = settings.chat_template and read_chat_template(settings.chat_template)
    gpu = gpu_for(device, gpu_share)
    # First, since on a GPU the large model's cache takes all the memory that is left.
    draft = load_draft(name, settings, limits, device, gpu_share) if settings.draft else None
    model, unsaved = load_weights(settings, device, gpu_share)
    text = load_text(model, settings, limits, template, context := context_length(model, settings.max_context))
    if draft:
        check_same_vocabulary(text.tokenizer, draft.tokenizer)
    vocab_size = text.decoding.vocab_size

    charge_for_layers(model)
    lora_base = LoraBase(model, settings)  # while the layers still have the checkpoint's names
    batched = _try_batching(name, model, settings, context, vocab_size, gpu, draft.batched if draft else None)
    with torch.inference_mode():
        while settings.adapters and batched and batched.prepare_for_adapters():
            pass

    def media_of(sequence: Sequence) -> dict[str, torch.Tensor]:
        return media_inputs(model, sequence.media, len(sequence.source or sequence.tokens))

    generate = GenerateEngine(model, media_of, vocab_size, step_tokens(settings, gpu))
    return LoadedModel(
        **vars(with_context(name, text, batched.context) if batched else text),
        model=model,
        device=device,
        reads_media=settings.traits.reads_media,
        engine=FallbackEngine(batched, generate) if batched else generate,
        on_gpu=bool(gpu),
        lora_base=lora_base,
        batched=batched,
        unsaved=unsaved,
        draft=draft,
    )


def with_context(name: str, text: ModelText, context: int) -> ModelText:
    """`context` is what the engine has room for."""
    if context < text.decoding.context:
        logger.warning("%s: the cache holds %d tokens of context; `cache_mb` sets it", name, context)
    return replace(text, decoding=replace(text.decoding, context=context))


def load_draft(name: str, settings: ModelSettings, limits: Limits, device: str, gpu_share: float) -> LoadedModel:
    try:
        draft = load(f"{name}'s draft model", draft_settings(settings), limits, device, gpu_share)
    except LoadFailed as error:
        raise LoadFailed(f"the draft model: {error.message}") from error
    if not draft.batched:
        raise LoadFailed("the draft model runs only through transformers' generate, so it cannot draft")
    return draft


def load_weights(
    settings: ModelSettings, device: str, gpu_share: float, shard: Shard | None = None
) -> tuple[Any, CachedWeights | None]:
    """The model, and its weights' entry in the cache if that has yet to be written."""
    checkpoint = fetch_checkpoint(settings, device)
    cached = CachedWeights(settings, checkpoint, shard) if is_cacheable(settings, checkpoint, device) else None
    if cached and (model := cached.load_model()) is not None:
        return model, None
    model = load_model(settings, device, gpu_share, checkpoint, shard)
    if cached:
        cached.record(model)
    return model, cached


def architecture_of(model: Any, settings: ModelSettings) -> Architecture:
    """Raises Unbatchable."""
    return architecture_class(model, settings.traits)(model, EncoderCache(int(settings.media_cache_mb * MEGABYTE)))


def _try_batching(
    name: str,
    model: Any,
    settings: ModelSettings,
    context: int,
    vocab_size: int,
    gpu: Gpu | None,
    draft: BatchedEngine | None,
) -> BatchedEngine | None:
    try:
        return start_batched_engine(architecture_of(model, settings), settings, context, vocab_size, gpu, draft)
    except Unbatchable as reason:
        if draft:
            raise LoadFailed(
                f"the model runs through transformers' generate, which takes no drafts: {reason}"
            ) from None
        logger.warning("%s runs one request at a time, through transformers' generate: %s", name, reason)
        return None
