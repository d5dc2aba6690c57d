"""What each dialect means by a parameter that is left out, and what it calls the fields that an error may name."""

from deployments.protocol import Conventions

HUGGING_FACE = Conventions()
COMPLETIONS = Conventions(
    new_tokens=16, samples=True, length_param="max_tokens", grammar_param="response_format", needs_prompt_logprobs=True
)
CHAT = Conventions(new_tokens=None, samples=True, length_param="max_tokens", grammar_param="response_format")
