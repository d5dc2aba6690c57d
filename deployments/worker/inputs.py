"""From a request to the engine's sequences: the chat template, the tokens, the parameters and the grammar."""

from collections.abc import Sequence as Items
from dataclasses import replace

from deployments.architectures.media_inputs import place
from deployments.engine.sequence import Sequence
from deployments.protocol import Media, Request
from deployments.protocol.errors import InvalidRequest
from deployments.protocol.parameters import token_ids
from deployments.worker.loader import LoadedModel
from deployments.worker.outputs import ChoiceDecoder


def prepare(
    loaded: LoadedModel, request: Request, media: Items[Media], group: object
) -> tuple[list[Sequence], dict[int, ChoiceDecoder]]:
    """A sequence for each choice, and by its id what turns its tokens into events. Slow, and safe on any thread."""
    codec, decoding = loaded.codec, loaded.decoding
    if request.truncate is not None:
        request = replace(request, truncate=min(request.truncate, decoding.prompt_room(request)))
    prompt = codec.encode(request, media, decoding.context)
    tokens = prompt.token_ids
    params = decoding.resolve(request, len(tokens))
    if (largest := max(tokens)) >= loaded.embedding_rows:
        message = f"the prompt holds token {largest}, but the model has weights for {loaded.embedding_rows} tokens"
        raise InvalidRequest(message)
    scored = request.echo and request.logprobs is not None
    if scored and decoding.encoder_decoder and request.conventions.needs_prompt_logprobs:
        raise InvalidRequest("an encoder-decoder model gives no log-probabilities for its prompt", "echo")
    constraint = codec.constraint(request, prompt, params.eos_ids)
    if constraint and params.num_beams > 1:
        raise InvalidRequest("a grammar does not work with beam search; set num_beams to 1", "num_beams")
    placed = place(loaded.model.config, loaded.tokenizer, tokens, media) if loaded.reads_media else []

    sequences, decoders = [], {}
    for index in range(request.n):
        sequence = Sequence(
            tokens=token_ids(loaded.decoder_start) if decoding.encoder_decoder else list(tokens),
            source=tokens if decoding.encoder_decoder else [],
            params=replace(params, seed=(params.seed + index) % 2**64),
            media=placed,
            constraint=constraint.copy() if constraint else None,
            scored=scored and not decoding.encoder_decoder,
            group=group,
        )
        reader = codec.reader(request, prompt, params.stated.stop or ())
        sequences.append(sequence)
        decoders[sequence.id] = ChoiceDecoder(index, tokens, request.echo, sequence.params, codec, reader)
    return sequences, decoders
