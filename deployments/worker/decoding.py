"""Resolves how a request is decoded: its own parameters over the model's `defaults` over generation_config.json."""

import logging
import secrets
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from deployments.engine.sampling.params import NOT_WITH_BEAMS, SamplingParams
from deployments.protocol import Request
from deployments.protocol.errors import ContextTooLong, InvalidRequest
from deployments.protocol.parameters import Parameters, token_ids

logger = logging.getLogger(__name__)

_GREEDY_BELOW = 1e-4  # a temperature
_UNSUPPORTED = (
    *("guidance_scale", "sequence_bias", "exponential_decay_length_penalty", "top_h", "penalty_alpha"),
    *("watermarking_config", "dola_layers", "force_words_ids", "diversity_penalty", "max_time", "token_healing"),
)
_TOKEN_FIELDS = (
    *("logit_bias", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("eos_token_id", "forced_bos_token_id", "forced_eos_token_id"),
)


@dataclass(frozen=True)
class DecodingDefaults:
    """One model's defaults and bounds, against which each request is resolved."""

    defaults: Parameters
    checkpoint: Parameters
    eos_ids: frozenset[int]
    vocab_size: int
    context: int
    encoder_decoder: bool
    new_tokens_limit: int
    searches_beams: bool = True

    @property
    def effective_defaults(self) -> Parameters:
        return _merge(self.checkpoint, self.defaults)

    def for_request(self, request: Request) -> "DecodingDefaults":
        """With the `defaults` and the limit that the ingress has sent along, if it has."""
        limit = _either(request.new_tokens_limit, self.new_tokens_limit)
        return replace(self, defaults=_either(request.defaults, self.defaults), new_tokens_limit=limit)

    def prompt_room(self, request: Request) -> int:
        """The longest prompt that leaves room for the reply: all of a stated length, else up to half the context."""
        if self.encoder_decoder:
            return self.context
        unstated = _either(self.effective_defaults.max_new_tokens, request.conventions.new_tokens, 1)
        return max(self.context - _either(request.parameters.max_new_tokens, min(unstated, self.context // 2)), 1)

    def resolve(self, request: Request, prompt_tokens: int) -> SamplingParams:
        parameters = _merge(self.checkpoint, self.defaults, request.parameters)
        for name in _TOKEN_FIELDS:
            if beyond := [token for token in token_ids(getattr(parameters, name)) if token >= self.vocab_size]:
                raise InvalidRequest(f"{name}: token {beyond[0]} is not in the vocabulary of {self.vocab_size}", name)
        if beyond := [token for token in request.stop_token_ids if token >= self.vocab_size]:
            message = f"stop_token_ids: token {beyond[0]} is not in the vocabulary of {self.vocab_size}"
            raise InvalidRequest(message, "stop_token_ids")
        eos_ids = self.eos_ids if parameters.eos_token_id is None else frozenset(token_ids(parameters.eos_token_id))
        params = SamplingParams(
            stated=parameters,
            sampled=self._is_sampled(request) and _either(parameters.temperature, 1) >= _GREEDY_BELOW,
            max_new_tokens=self._new_tokens(request, prompt_tokens),
            seed=_either(parameters.seed, request.fallback_seed, secrets.randbits(53)),
            seed_is_known=parameters.seed is not None or request.reports_seed,
            eos_ids=eos_ids.union(request.stop_token_ids),
            logprobs=request.logprobs,
        )
        if (least := request.parameters.min_new_tokens or 0) > params.max_new_tokens:
            message = f"min_new_tokens is {least}, but at most {params.max_new_tokens} tokens may be generated"
            raise InvalidRequest(message, "min_new_tokens")
        if params.num_beams > 1 and not self.searches_beams:
            message = f"beam search ({params.num_beams} beams) does not work with tensor_parallel; set num_beams to 1"
            raise InvalidRequest(message, "num_beams")
        if params.num_beams > 1:
            _check_beams(request, params)
        return params

    def _is_sampled(self, request: Request) -> bool:
        asked, defaults, checkpoint = request.parameters, self.defaults, self.checkpoint
        if not request.conventions.samples:
            implied = any(value is not None for value in (asked.temperature, asked.top_p, asked.top_k))
            return _either(asked.do_sample, defaults.do_sample, implied or None, checkpoint.do_sample, False)
        by_request, by_default = (layer.temperature is not None or None for layer in (asked, defaults))
        return _either(asked.do_sample, by_request, defaults.do_sample, by_default, checkpoint.do_sample, True)

    def _new_tokens(self, request: Request, prompt_tokens: int) -> int:
        """A length that the request states must fit, unless its conventions say otherwise. Others give way.

        A default `max_length` was chosen without knowing the prompt, so it bounds the reply alone.
        """
        used = 1 if self.encoder_decoder else prompt_tokens  # an encoder's prompt leaves the decoder its whole context
        room = self.context - used
        stated = _length(request.parameters, used)
        if stated and request.conventions.length_gives_way:
            stated = min(stated, room) if room > 0 else None
        others = [_length(layer, int(self.encoder_decoder)) for layer in (self.defaults, self.checkpoint)]
        if prompt_tokens > self.context or _either(stated, 1) > room:
            raise ContextTooLong(
                f"this model's maximum context length is {self.context} tokens, but the prompt has {prompt_tokens}"
                + (f" and {stated} more were asked for" if stated else "")
            )
        if stated is None:
            wanted = _either(
                *(length for length in others if length and length > 0), request.conventions.new_tokens, room
            )
            return min(max(wanted, request.parameters.min_new_tokens or 0), room, self.new_tokens_limit)
        if stated <= 0 and request.parameters.max_new_tokens is None:
            raise InvalidRequest(f"max_length leaves no room after the prompt's {used} tokens", "max_length")
        if stated > self.new_tokens_limit:
            message = f"{stated} new tokens are over the limit of {self.new_tokens_limit} (limits.new_tokens)"
            raise InvalidRequest(message, "max_new_tokens")
        return stated


def checkpoint_parameters(stated: dict[str, Any]) -> Parameters:
    """Reads what a generation_config.json states, and warns of all in it that will have no effect."""
    accepted = {}
    for key, value in stated.items():
        name = "stop" if key == "stop_strings" else key
        if name == "eos_token_id":  # joined with the tokenizer's and the config's, in DecodingDefaults.eos_ids
            continue
        if name in Parameters.model_fields:
            try:
                checked = Parameters.model_validate(
                    {name: [value] if name == "stop" and isinstance(value, str) else value}
                )
                accepted[name] = getattr(checked, name)
            except ValidationError:
                logger.warning("generation_config.json: %s = %r is out of range, and is not applied", key, value)
        elif key in _UNSUPPORTED and value:
            logger.warning("generation_config.json: %s is not supported, and is not applied", key)
    return Parameters(**accepted)


def _check_beams(request: Request, params: SamplingParams) -> None:
    if request.n > params.num_beams:
        raise InvalidRequest(f"beam search with {params.num_beams} beams cannot return {request.n} sequences", "n")
    for name in NOT_WITH_BEAMS:
        if getattr(params.stated, name):
            raise InvalidRequest(f"{name} does not work with beam search; set num_beams to 1", name)


def _length(parameters: Parameters, used: int) -> int | None:
    if parameters.max_new_tokens is None and parameters.max_length is not None:
        return parameters.max_length - used
    return parameters.max_new_tokens


def _merge(*layers: Parameters) -> Parameters:
    """Later layers win."""
    return Parameters.model_construct(**{key: value for layer in layers for key, value in layer if value is not None})


def _either(*values: Any) -> Any:
    return next(value for value in values if value is not None)
