"""The changes that parameters make to logits, in the order in which transformers' `generate` makes them."""

from collections.abc import Callable
from functools import partial

import torch
import transformers as hf

from deployments.engine.sequence import Sequence
from deployments.worker.decoding import Decoding

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # ([1, tokens], [1, vocabulary]) to the latter


def processors(decoding: Decoding, sequence: Sequence, device: torch.device) -> list[Processor]:
    """Those that apply whether or not tokens are drawn at random."""
    settings, start, eos = decoding.parameters, sequence.prompt_length, sorted(decoding.eos_ids)
    chain: list[Processor] = []

    def source() -> torch.Tensor:
        return torch.tensor([sequence.source or sequence.tokens], device=device)

    if settings.logit_bias:
        tokens, biases = (torch.tensor(each, device=device) for each in zip(*settings.logit_bias.items(), strict=True))
        chain.append(lambda _, scores: scores.index_add(1, tokens, biases[None].float()))
    if settings.encoder_repetition_penalty not in (None, 1):
        chain.append(hf.EncoderRepetitionPenaltyLogitsProcessor(settings.encoder_repetition_penalty, source()))
    if settings.repetition_penalty not in (None, 1):
        chain.append(hf.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty))
    if settings.frequency_penalty or settings.presence_penalty:
        chain.append(partial(_penalize, start, settings.frequency_penalty or 0, settings.presence_penalty or 0))
    if settings.no_repeat_ngram_size:
        chain.append(hf.NoRepeatNGramLogitsProcessor(settings.no_repeat_ngram_size))
    if settings.encoder_no_repeat_ngram_size:
        chain.append(hf.EncoderNoRepeatNGramLogitsProcessor(settings.encoder_no_repeat_ngram_size, source()))
    if decoding.bad_words:
        chain.append(hf.NoBadWordsLogitsProcessor(decoding.bad_words))
    shortest = settings.min_length or 0 if settings.min_new_tokens is None else start + settings.min_new_tokens
    if eos and shortest > start:
        chain.append(hf.MinLengthLogitsProcessor(shortest, eos, device=device))
    if settings.forced_bos_token_id is not None:
        chain.append(hf.ForcedBOSTokenLogitsProcessor(settings.forced_bos_token_id))
    if (last := settings.forced_eos_token_id) not in (None, ()):
        forced = list(last) if isinstance(last, tuple) else last
        chain.append(hf.ForcedEOSTokenLogitsProcessor(start + decoding.max_new_tokens, forced, device=device))
    if settings.suppress_tokens:
        chain.append(hf.SuppressTokensLogitsProcessor(settings.suppress_tokens, device=device))
    if settings.begin_suppress_tokens:
        begin = start + (start == 1 and settings.forced_bos_token_id is not None)
        chain.append(hf.SuppressTokensAtBeginLogitsProcessor(settings.begin_suppress_tokens, begin, device=device))
    return chain


def warpers(decoding: Decoding, device: torch.device) -> list[Processor]:
    """Those that follow the temperature and top_k. None reads the tokens, or depends on the vocabulary's order."""
    settings = decoding.parameters
    kinds = (
        (settings.top_p, 1, hf.TopPLogitsWarper),
        (settings.min_p, 0, hf.MinPLogitsWarper),
        (settings.typical_p, 1, hf.TypicalLogitsWarper),
        (settings.epsilon_cutoff, 0, hf.EpsilonLogitsWarper),
        (settings.eta_cutoff, 0, partial(hf.EtaLogitsWarper, device=device)),
    )
    return [kind(value) for value, neutral, kind in kinds if decoding.sampled and value not in (None, neutral)]


def _penalize(
    start: int, frequency: float, presence: float, tokens: torch.Tensor, scores: torch.Tensor
) -> torch.Tensor:
    """OpenAI's two penalties, which count generated tokens only."""
    generated = tokens[:, start:]
    counts = torch.zeros_like(scores).scatter_add(1, generated, torch.ones_like(generated, dtype=scores.dtype))
    return scores - frequency * counts - presence * (counts > 0)
