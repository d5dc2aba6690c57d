"""What a worker needs to read prompts and write replies, whichever engine computes them."""

import logging
from dataclasses import dataclass
from typing import Any

from deployments.config import Limits, ModelSettings
from deployments.loading.tokenizers import load_processor, load_tokenizer
from deployments.protocol.errors import LoadFailed
from deployments.protocol.parameters import token_ids
from deployments.text.codec import TextCodec
from deployments.worker.decoding import DecodingDefaults, checkpoint_parameters

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelText:
    tokenizer: Any
    codec: TextCodec
    decoding: DecodingDefaults
    decoder_start: int | None  # the token that an encoder-decoder's replies begin with
    embedding_rows: int


def load_text(model: Any, settings: ModelSettings, limits: Limits, template: str | None, context: int) -> ModelText:
    """The model needs no weights. `template` takes the place of the checkpoint's chat template."""
    processor = load_processor(settings) if settings.traits.reads_media else None
    tokenizer = processor.tokenizer if processor else load_tokenizer(settings)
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
    decoding = DecodingDefaults(
        settings.defaults,
        checkpoint_parameters(generation.to_diff_dict()),
        eos_ids,
        vocab_size=min(codec.vocab_size, text_config.vocab_size),
        context=context,
        encoder_decoder=encoder_decoder,
        new_tokens_limit=limits.new_tokens,
        searches_beams=settings.tensor_parallel == 1,
    )
    return ModelText(tokenizer, codec, decoding, decoder_start, rows)
