"""From a request to the engine's sequences: the chat template, the tokens, the parameters and the grammar."""

from collections.abc import Sequence as Items
from dataclasses import replace

from deployments.architectures.media_inputs import place
from deployments.engine.sampling.draws import skip_draws
from deployments.engine.sampling.params import Sample, SamplingParams
from deployments.engine.sequence import Sequence
from deployments.protocol import Media, Request
from deployments.protocol.errors import InvalidRequest, ReplicaLost
from deployments.protocol.parameters import token_ids
from deployments.worker.loader import LoadedModel
from deployments.worker.outputs import ChoiceDecoder


def prepare(
    name: str, loaded: LoadedModel, request: Request, media: Items[Media], group: object
) -> tuple[list[Sequence], dict[int, ChoiceDecoder]]:
    """A sequence for each choice, and by its id what turns its tokens into events. Slow, and safe on any thread."""
    codec, decoding = loaded.codec, loaded.decoding.for_request(request)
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
    if request.progress and params.num_beams > 1:  # the beams that lost are gone, and they decide what comes next
        raise ReplicaLost.of(name)
    placed = place(loaded.model.config, loaded.tokenizer, tokens, media) if loaded.reads_media else []

    sequences, decoders = [], {}
    choices = request.progress.tokens if request.progress else {index: [] for index in range(request.n)}
    for index, given in choices.items():
        sequence = Sequence(
            tokens=token_ids(loaded.decoder_start) if decoding.encoder_decoder else list(tokens),
            source=tokens if decoding.encoder_decoder else [],
            params=_choice_params(params, index, len(given), loaded),
            media=placed,
            constraint=constraint.copy() if constraint else None,
            scored=scored and not decoding.encoder_decoder,
            group=group,
            adapter=loaded.adapter,
        )
        reader = codec.reader(request, prompt, params.stated.stop or ())
        sequences.append(sequence)
        decoder = decoders[sequence.id] = ChoiceDecoder(index, tokens, request.echo, sequence.params, codec, reader)
        if given and not _replay(given, sequence, decoder):
            raise ReplicaLost.of(name)
    return sequences, decoders


def _choice_params(params: SamplingParams, index: int, generated: int, loaded: LoadedModel) -> SamplingParams:
    """A resumed choice's random generator is wound forward here, because on the engine's thread all would wait."""
    seed, generator = (params.seed + index) % 2**64, None
    if generated and params.sampled and params.seed_is_known and loaded.device == "cpu":
        generator = skip_draws(seed, generated, loaded.model.config.get_text_config(decoder=True).vocab_size)
    return replace(params, seed=seed, generator=generator)


def _replay(tokens: list[int], sequence: Sequence, decoder: ChoiceDecoder) -> bool:
    """Brings the grammar and the reader to where a lost replica had them, and tells whether the choice can go on.

    The events are dropped, since the caller has them. A random draw depends only on the seed and the position.
    """
    output = sequence.extend(map(Sample, tokens))
    for _ in decoder.decode(output, 0.0):
        pass
    return not (output.is_last or decoder.finished)
