"""The request options that OpenAI's three generating routes share, with those that vLLM and LiteLLM add."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from deployments.api.grammars import Format, GuidedOptions
from deployments.api.options import FIT_THE_CONTEXT, BodyModel, Options
from deployments.protocol import Chat, Conventions, Finish, Request
from deployments.protocol.errors import InvalidRequest
from deployments.protocol.parameters import Count, Positive, TokenId


class StreamOptions(BodyModel):
    ignored_keys: ClassVar = frozenset({"include_obfuscation", "continuous_usage_stats"})

    include_usage: bool = False


class OpenAiOptions(Options, GuidedOptions):
    ignored_keys: ClassVar = frozenset(
        # Labels, billing and storage.
        {"user", "metadata", "client_metadata", "litellm_metadata", "safety_identifier", "request_id", "store"}
        # Speed and caching.
        | {"service_tier", "priority", "prediction", "cache_prompt", "cache_salt", "guided_decoding_backend"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "storage_routing"}
        # A client's own settings, which LiteLLM and others let through into the body.
        | {"max_retries", "num_retries", "timeout", "request_timeout", "stream_timeout", "extra_headers"}
        | {"drop_params", "caching"}
    )
    ignored_values: ClassVar = {
        "watermark": (False,),
        "best_of": (1,),
        "suffix": ("",),
        "echo": (False,),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "use_beam_search": (False,),
        "spaces_between_special_tokens": (False, True),  # in vLLM too, it does nothing with a fast tokenizer
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
        "bad_words": ([],),
        "mm_processor_kwargs": ({},),
        "extra_body": ({},),
    }
    aliases: ClassVar = Options.aliases | {"max_completion_tokens": "max_new_tokens"}

    max_completion_tokens: Count | None = Field(None, description="The same as `max_tokens`, and wins over it.")
    stream_options: StreamOptions = StreamOptions()
    skip_special_tokens: bool = True
    stop_token_ids: tuple[TokenId, ...] = Field((), description="Tokens that end the reply, beside the model's own.")
    truncate_prompt_tokens: Annotated[
        Positive | Literal[-1] | None, Field(description="Keep only the prompt's last tokens; -1 for as many as fit.")
    ] = None

    @field_validator("top_k", mode="before")
    @classmethod
    def _read_off(cls, top_k: Any) -> Any:
        return 0 if top_k == -1 else top_k  # vLLM's way to turn it off

    def to_request(
        self, prompt: str | list[int] | Chat, conventions: Conventions, reply_format: Format | None, **fields: Any
    ) -> Request:
        if self.stop_token_ids and self.ignore_eos:
            raise InvalidRequest("`ignore_eos` would also ignore `stop_token_ids`. Send one of them.", "stop_token_ids")
        grammar, param = self.choose_grammar(reply_format, conventions.grammar_param)
        return Request(
            prompt,
            self.to_parameters(),
            replace(conventions, grammar_param=param),
            n=self.n,
            stream=self.stream,
            grammar=grammar,
            truncate=FIT_THE_CONTEXT if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens,
            stop_token_ids=self.stop_token_ids,
            skip_special_tokens=self.skip_special_tokens,
            **fields,
        )


class ChoicesOptions(OpenAiOptions):
    """For the two routes that answer with `choices`."""

    response_format: Format | None = None
    include_stop_str_in_output: bool = False

    def ending(self, finish: Finish | None) -> str:
        """What follows a choice's text."""
        return (finish.stop or "") if finish and self.include_stop_str_in_output else ""
