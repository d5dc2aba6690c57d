"""Turns the inputs of an embedding model or a classifier into tokens, as sentence-transformers does."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tokenizers import normalizers

from deployments.loading.sentence_config import SentenceConfig
from deployments.protocol import PoolingRequest, TokenizedText, Truncation
from deployments.protocol.errors import ContextTooLong, InvalidRequest
from deployments.protocol.pooling import Input

# Tokenizing megabytes takes seconds, so only this much of a text is read: far more than the context can hold.
_CHARACTERS_A_TOKEN = 64
_FEWEST_CHARACTERS = 65536
_HOW_TO_TRUNCATE = "Shorten it, send `truncate: true`, or set `auto_truncate` for this model."


class PoolingCodec:
    """Only one thread may use it, since truncation is a setting of the tokenizer."""

    def __init__(self, tokenizer: Any, config: SentenceConfig, context: int, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self._context = context
        self._vocab_size = vocab_size
        self._own_side = tokenizer.truncation_side
        self._templated = bool(tokenizer.chat_template) and config.uses_chat_template is not False
        if config.lower_case:
            backend = tokenizer.backend_tokenizer
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        framed = tokenizer("a", return_special_tokens_mask=True)
        mask, ids = framed["special_tokens_mask"], framed["input_ids"]
        self._opening, self._closing = ids[: mask.index(0)], ids[len(ids) - mask[::-1].index(0) :]

    def encode(self, request: PoolingRequest, rows: range) -> list[TokenizedText]:
        prompt = self._prompt(request.prompt_name)
        prompt_length = 0 if self._config.pools_prompt or self._templated else self._prompt_length(prompt)
        texts = []
        for given, field in ((request.inputs[row], request.fields[row]) for row in rows):
            if isinstance(given, list):
                text = self._from_ids(given, request, field)
            else:
                text = replace(self._from_text(given, prompt, request, field), prompt_length=prompt_length)
            if not text.token_ids:
                raise InvalidRequest(f"`{field}` is empty.", field)
            if (highest := max(text.token_ids)) >= self._vocab_size:
                raise InvalidRequest(f"`{field}` has the token {highest}, but the model has {self._vocab_size}.", field)
            texts.append(text)
        return texts

    def _prompt(self, name: str | None) -> str:
        prompts = self._config.prompts
        if name is not None and name not in prompts:
            choices = f"Its prompts are: {', '.join(prompts)}." if prompts else "It has none."
            raise InvalidRequest(f"`prompt_name`: the model has no prompt '{name[:200]}'. {choices}", "prompt_name")
        return self._config.default_prompt if name is None else prompts[name]

    def _prompt_length(self, prompt: str) -> int:
        """With the special tokens before it."""
        if not prompt:
            return 0
        ids = self._tokenizer(prompt)["input_ids"]
        return len(ids) - (ids[-1] in self._tokenizer.all_special_ids)

    def _length(self, truncation: Truncation | None) -> int:
        return min(self._context, (truncation and truncation.length) or self._context)

    def _is_left(self, truncation: Truncation | None) -> bool:
        return ((truncation and truncation.side) or self._own_side) == "left"

    def _from_text(self, given: Input, prompt: str, request: PoolingRequest, field: str) -> TokenizedText:
        truncation, length = request.truncation, self._length(request.truncation)
        parts = [self._clip(str(part), truncation, field) for part in (given if isinstance(given, tuple) else [given])]
        if truncation and truncation.second_length:
            parts[1] = self._first_tokens(parts[1], truncation.second_length)
        if self._templated:
            ids = self._with_template(parts, prompt)
            return TokenizedText(self._cut(ids, truncation, field, [], lambda: self._template_end(parts, prompt)))

        parts[0] = prompt + parts[0]
        options = {"add_special_tokens": request.add_special_tokens is not False, "verbose": False}
        encoded = self._tokenizer(*parts, **options)
        if truncation and len(encoded["input_ids"]) > length:
            if length <= self._tokenizer.num_special_tokens_to_add(pair=len(parts) == 2):
                raise self._cannot_cut(field, length)
            self._tokenizer.truncation_side = "left" if self._is_left(truncation) else "right"
            try:
                encoded = self._tokenizer(*parts, **options, truncation=truncation.strategy, max_length=length)
            except Exception:  # the tokenizers library has no class of its own for a text that it cannot cut enough
                raise self._cannot_cut(field, length) from None
        if len(encoded["input_ids"]) > length:
            raise self._cannot_cut(field, length) if truncation else self._too_long(field, len(encoded["input_ids"]))
        return TokenizedText(encoded["input_ids"], encoded.get("token_type_ids"), is_pair=len(parts) == 2)

    def _from_ids(self, ids: list[int], request: PoolingRequest, field: str) -> TokenizedText:
        opening, closing = ([], []) if request.add_special_tokens is False else (self._opening, self._closing)
        if request.prompt_name is not None:
            raise InvalidRequest("`prompt_name` cannot go with token ids, which are read as they are.", "prompt_name")
        if request.add_special_tokens:
            ids = [*opening, *ids, *closing]
        elif ids[: len(opening)] != opening or ids[len(ids) - len(closing) :] != closing:
            raise InvalidRequest(
                f"`{field}` lacks the special tokens {opening + closing} that this model's tokenizer puts around a "
                "text, so its ids may be another tokenizer's. Send text: in LangChain, set "
                "`check_embedding_ctx_length=False`. If the ids are this model's, state `add_special_tokens`.",
                field,
            )
        return TokenizedText(self._cut(ids, request.truncation, field, opening, lambda: closing))

    def _cut(
        self,
        ids: list[int],
        truncation: Truncation | None,
        field: str,
        opening: list[int],
        find_closing: Callable[[], list[int]],
    ) -> list[int]:
        """Keeps the tokens that frame the text."""
        if len(ids) <= (length := self._length(truncation)):
            return ids
        if not truncation:
            raise self._too_long(field, len(ids))
        closing = find_closing()
        if length <= len(opening) + len(closing):
            raise self._cannot_cut(field, length)
        if self._is_left(truncation):
            return opening + ids[len(ids) - length + len(opening) :]
        return ids[: length - len(closing)] + closing

    def _clip(self, text: str, truncation: Truncation | None, field: str) -> str:
        most = max(_FEWEST_CHARACTERS, _CHARACTERS_A_TOKEN * self._context)
        if len(text) <= most:
            return text
        clipped = text[-most:] if self._is_left(truncation) else text[:most]
        if len(self._tokenizer(clipped, add_special_tokens=False, verbose=False)["input_ids"]) <= self._context:
            raise ContextTooLong(f"`{field}` has {len(text)} characters, and this model reads up to {most}.", field)
        if not truncation:
            raise self._too_long(field, f"more than {self._context}")
        return clipped

    def _first_tokens(self, text: str, count: int) -> str:
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        spans = encoded["offset_mapping"]
        return text[: spans[count - 1][1]] if len(spans) > count else text

    def _with_template(self, parts: list[str], prompt: str) -> list[int]:
        turns = [("system", prompt)] if prompt else []
        turns += zip(("query", "document") if len(parts) == 2 else ("user",), parts, strict=True)
        messages = [{"role": role, "content": content} for role, content in turns]
        text = self._tokenizer.apply_chat_template(messages, tokenize=False, **self._config.template_arguments)
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _template_end(self, parts: list[str], prompt: str) -> list[int]:
        """What the template puts after the last text: the tokens with which two different texts both end."""
        rendered = [self._with_template([text] * len(parts), prompt)[::-1] for text in ("yes", "one two")]
        return list(os.path.commonprefix(rendered))[::-1]  # noqa: RUF071 (of lists, not of paths)

    def _too_long(self, field: str, count: int | str) -> ContextTooLong:
        return ContextTooLong(
            f"`{field}` has {count} tokens, but this model's maximum context length is {self._context}. "
            + _HOW_TO_TRUNCATE,
            field,
        )

    def _cannot_cut(self, field: str, length: int) -> ContextTooLong:
        return ContextTooLong(f"`{field}` cannot be cut to {length} tokens: what must be kept of it is longer.", field)
