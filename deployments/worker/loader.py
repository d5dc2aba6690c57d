"""Loads a model and builds its engine."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from deployments.architectures import architecture_class
from deployments.architectures.media_inputs import media_inputs
from deployments.config import MEGABYTE, Limits, ModelSettings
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
from deployments.loading.tokenizers import load_processor, load_tokenizer
from deployments.protocol.errors import LoadFailed
from deployments.protocol.parameters import token_ids
from deployments.text.codec import TextCodec
from deployments.worker.decoding import DecodingDefaults, checkpoint_parameters

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    model: Any
    tokenizer: Any
    codec: TextCodec
    decoding: DecodingDefaults
    decoder_start: int | None  # the token that an encoder-decoder's replies begin with
    embedding_rows: int
    reads_media: bool
    engine: Engine
    batched: BatchedEngine | None  # the part of `engine` that batches, if the architecture allows one
    on_gpu: bool
    lora_base: LoraBase
    unsaved: CachedWeights | None  # for the tuner to save, once it has packed them
    draft: "LoadedModel | None" = None
    adapter: int = 0  # the id of the adapter whose view of the model this is


@torch.no_grad()
def load(name: str, settings: ModelSettings, limits: Limits, device: str, gpu_share: float) -> LoadedModel:
    logger.info("Loading %s on %s", name, device)
    template = settings.chat_template and read_chat_template(settings.chat_template)
    gpu = gpu_for(device, gpu_share)
    # First, since on a GPU the large model's cache takes all the memory that is left.
    draft = _load_draft(name, settings, limits, device, gpu_share) if settings.draft else None
    model, unsaved = _load_weights(settings, device, gpu_share)
    processor = load_processor(settings) if settings.traits.reads_media else None
    tokenizer = processor.tokenizer if processor else load_tokenizer(settings)
    if draft:
        check_same_vocabulary(tokenizer, draft.tokenizer)
    if template:
        (processor or tokenizer).chat_template = template
    text_config, generation = model.config.get_text_config(decoder=True), model.generation_config
    ends = [getattr(each, "eos_token_id", None) for each in (tokenizer, model.config, text_config, generation)]
    eos_ids = frozenset(token for token in token_ids(ends) if 0 <= token < text_config.vocab_size)
    encoder_decoder = model.config.is_encoder_decoder
    decoder_start = next(iter(token_ids([generation.decoder_start_token_id, generation.bos_token_id])), None)
    if encoder_decoder and decoder_start is None:
        raise LoadFailed("the checkpoint states no decoder_start_token_id")
    codec = TextCodec(
        tokenizer, processor, eos_ids=eos_ids, encoder_decoder=encoder_decoder, tool_format=settings.tool_format
    )
    if codec.vocab_size > (rows := model.get_input_embeddings().weight.shape[0]):
        logger.warning("The tokenizer has %d tokens, but the weights only %d", codec.vocab_size, rows)
    vocab_size = min(codec.vocab_size, text_config.vocab_size)

    charge_for_layers(model)
    context = context_length(model, settings.max_context)
    lora_base = LoraBase(model, settings)  # while the layers still have the checkpoint's names
    batched = _try_batching(name, model, settings, context, vocab_size, gpu, draft.batched if draft else None)
    with torch.inference_mode():
        while settings.adapters and batched and batched.prepare_for_adapters():
            pass
    decoding = DecodingDefaults(
        settings.defaults,
        checkpoint_parameters(generation.to_diff_dict()),
        eos_ids,
        vocab_size=vocab_size,
        context=batched.context if batched else context,
        encoder_decoder=encoder_decoder,
        new_tokens_limit=limits.new_tokens,
    )

    def media_of(sequence: Sequence) -> dict[str, torch.Tensor]:
        return media_inputs(model, sequence.media, len(sequence.source or sequence.tokens))

    generate = GenerateEngine(model, media_of, vocab_size, step_tokens(settings, gpu))
    engine = FallbackEngine(batched, generate) if batched else generate
    reads_media = settings.traits.reads_media
    return LoadedModel(
        model,
        tokenizer,
        codec,
        decoding,
        decoder_start,
        rows,
        reads_media,
        engine,
        batched,
        bool(gpu),
        lora_base,
        unsaved,
        draft,
    )


def _load_draft(name: str, settings: ModelSettings, limits: Limits, device: str, gpu_share: float) -> LoadedModel:
    try:
        draft = load(f"{name}'s draft model", draft_settings(settings), limits, device, gpu_share)
    except LoadFailed as error:
        raise LoadFailed(f"the draft model: {error.message}") from error
    if not draft.batched:
        raise LoadFailed("the draft model runs only through transformers' generate, so it cannot draft")
    return draft


def _load_weights(settings: ModelSettings, device: str, gpu_share: float) -> tuple[Any, CachedWeights | None]:
    """The model, and its weights' entry in the cache if that has yet to be written."""
    checkpoint = fetch_checkpoint(settings, device)
    cached = CachedWeights(settings, checkpoint) if is_cacheable(settings, checkpoint, device) else None
    if cached and (model := cached.load_model()) is not None:
        return model, None
    model = load_model(settings, device, gpu_share, checkpoint)
    if cached:
        cached.record(model)
    return model, cached


def _try_batching(
    name: str,
    model: Any,
    settings: ModelSettings,
    context: int,
    vocab_size: int,
    gpu: Gpu | None,
    draft: BatchedEngine | None,
) -> BatchedEngine | None:
    encoder_cache = EncoderCache(int(settings.media_cache_mb * MEGABYTE))
    try:
        architecture = architecture_class(model, settings.traits)(model, encoder_cache)
        batched = start_batched_engine(architecture, settings, context, vocab_size, gpu, draft)
    except Unbatchable as reason:
        if draft:
            raise LoadFailed(
                f"the model runs through transformers' generate, which takes no drafts: {reason}"
            ) from None
        logger.warning("%s runs one request at a time, through transformers' generate: %s", name, reason)
        return None
    if batched.context < context:
        logger.warning("%s: the cache holds %d tokens of context; `cache_mb` sets it", name, batched.context)
    return batched
