"""Each dialect's defaults for omitted parameters, and its names for the fields that errors refer to."""

from dataclasses import replace

from deployments.protocol import Conventions

HUGGING_FACE = Conventions()
COMPLETIONS = Conventions(
    new_tokens=16, samples=True, length_param="max_tokens", grammar_param="response_format", needs_prompt_logprobs=True
)
CHAT = Conventions(new_tokens=None, samples=True, length_param="max_tokens", grammar_param="response_format")
RESPONSES = replace(CHAT, length_param="max_output_tokens", grammar_param="text.format")
# Anthropic's clients must state `max_tokens`, so many send a large number that has nothing to do with the model.
MESSAGES = replace(CHAT, grammar_param="output_config.format", length_gives_way=True)
