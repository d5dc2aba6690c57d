"""The request options that OpenAI's three generating routes share."""

from typing import ClassVar

from pydantic import Field

from deployments.api.options import BodyModel, Options
from deployments.protocol.parameters import Count


class StreamOptions(BodyModel):
    ignored_keys: ClassVar = frozenset({"include_obfuscation", "continuous_usage_stats"})

    include_usage: bool = False


class OpenAiOptions(Options):
    ignored_keys: ClassVar = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "cache_prompt"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    )
    ignored_values: ClassVar = {
        "watermark": (False,),
        "best_of": (1,),
        "suffix": ("",),
        "echo": (False,),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "skip_special_tokens": (True,),
    }
    aliases: ClassVar = Options.aliases | {"max_completion_tokens": "max_new_tokens"}

    max_completion_tokens: Count | None = Field(None, description="The same as `max_tokens`, and wins over it.")
    stream_options: StreamOptions = StreamOptions()
