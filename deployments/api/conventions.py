"""Each dialect's defaults for omitted parameters, and its names for the fields that errors refer to."""

from deployments.protocol import Conventions

HUGGING_FACE = Conventions()
COMPLETIONS = Conventions(
    new_tokens=16, samples=True, length_param="max_tokens", grammar_param="response_format", needs_prompt_logprobs=True
)
CHAT = Conventions(new_tokens=None, samples=True, length_param="max_tokens", grammar_param="response_format")
