"""Turns the inputs of an embedding model or a classifier into tokens, as sentence-transformers does."""

import os
from dataclasses import replace
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError
from tokenizers import normalizers

from deployments.loading.sentence_config import SentenceConfig
from deployments.protocol import PoolingRequest, TokenizedText, Truncation
from deployments.protocol.errors import ContextTooLong, InvalidRequest
from deployments.text.frames import Frame, keep, share_room

# Tokenizing megabytes takes seconds, so only this much of a text is read: far more than the context can hold.
_CHARACTERS_A_TOKEN = 64
_FEWEST_CHARACTERS = 65536
_HOW_TO_TRUNCATE = "Shorten it, send `truncate: true`, or set `auto_truncate` for this model."


class PoolingCodec:
    """Only one thread may use it. `num_types` is how many type ids the model has, or 0 if it reads none."""

    def __init__(self, tokenizer: Any, config: SentenceConfig, context: int, vocab_size: int, num_types: int) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self._context = context
        self._vocab_size = vocab_size
        if config.lower_case:
            backend = tokenizer.backend_tokenizer
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        self._frames = {(n, special): Frame.of(tokenizer, n, special) for n in (1, 2) for special in (True, False)}
        self._ids = lru_cache(4)(self._tokenize)  # a query is tokenized once for all its documents
        self.takes_pairs = not 0 < num_types <= max(self._frames[2, True].text_types or [0])
        # transformers' pipelines use no chat template, so classification has none.
        has_template = bool(tokenizer.chat_template) and config.uses_chat_template is not False
        self._templated = {"embed": has_template, "rerank": has_template and self._template_shows_pairs()}

    def encode(self, request: PoolingRequest, row: int) -> TokenizedText:
        given, field = request.inputs[row], request.fields[row]
        if isinstance(given, list):
            text = self._from_ids(given, request, field)
        else:
            text = self._from_texts([given] if isinstance(given, str) else list(given), request, field)
        if not text.token_ids:
            raise InvalidRequest(f"`{field}` is empty.", field)
        if (highest := max(text.token_ids)) >= self._vocab_size:
            raise InvalidRequest(f"`{field}` has the token {highest}, but the model has {self._vocab_size}.", field)
        return text

    def _from_texts(self, texts: list[str], request: PoolingRequest, field: str) -> TokenizedText:
        truncation, prompt = request.truncation, self._prompt(request.prompt_name)
        if request.task == "classify" and texts[1:] == [""]:  # as in transformers' pipeline
            del texts[1]
        texts = [self._clip(text, truncation, field) for text in texts]
        if truncation and truncation.second_length:
            texts[1] = self._cut_text(texts[1], truncation.second_length, self._from_end(truncation))
        if self._templated.get(request.task):
            return self._with_template(texts, prompt, truncation, field)
        if len(texts) == 2 and not self.takes_pairs:
            raise InvalidRequest(f"`{field}` is a pair of texts, and this model reads only one.", field)
        frame = self._frames[len(texts), request.add_special_tokens is not False]
        text = self._fit(frame, [self._ids(each) for each in (prompt + texts[0], *texts[1:])], truncation, field)
        return text if self._config.pools_prompt else replace(text, prompt_length=self._prompt_length(prompt))

    def _from_ids(self, ids: list[int], request: PoolingRequest, field: str) -> TokenizedText:
        if request.prompt_name is not None:
            raise InvalidRequest("`prompt_name` cannot go with token ids, which are read as they are.", "prompt_name")
        frame = self._frames[1, request.add_special_tokens is not False]
        if request.add_special_tokens is None:
            opening, closing = frame.gaps
            inner = ids[len(opening) : len(ids) - len(closing)]
            if ids != opening + inner + closing:
                raise InvalidRequest(
                    f"`{field}` lacks the special tokens {opening + closing} that this model's tokenizer puts around a "
                    "text, so its ids may be another tokenizer's. Send text: in LangChain, set "
                    "`check_embedding_ctx_length=False`. If the ids are this model's, state `add_special_tokens`.",
                    field,
                )
            ids = inner
        return self._fit(frame, [ids], request.truncation, field)

    def _fit(self, frame: Frame, texts: list[list[int]], truncation: Truncation | None, field: str) -> TokenizedText:
        length = min(self._context, (truncation and truncation.length) or self._context)
        if (total := frame.size + sum(map(len, texts))) <= length:
            return frame.around(texts)
        if not truncation:
            raise self._too_long(field, total)
        counts = share_room(list(map(len, texts)), length - frame.size, truncation.strategy == "only_first")
        if any(count < min(1, len(ids)) for ids, count in zip(texts, counts, strict=True)):
            raise ContextTooLong(f"`{field}` cannot be cut to {length} tokens: what must stay of it is longer.", field)
        from_end = self._from_end(truncation)
        return frame.around([keep(ids, count, from_end=from_end) for ids, count in zip(texts, counts, strict=True)])

    def _tokenize(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _from_end(self, truncation: Truncation | None) -> bool:
        return ((truncation and truncation.side) or self._tokenizer.truncation_side) == "left"

    def _clip(self, text: str, truncation: Truncation | None, field: str) -> str:
        most = max(_FEWEST_CHARACTERS, _CHARACTERS_A_TOKEN * self._context)
        if len(text) <= most:
            return text
        clipped = text[-most:] if self._from_end(truncation) else text[:most]
        if len(self._ids(clipped)) <= self._context:
            raise ContextTooLong(f"`{field}` has {len(text)} characters, and this model reads up to {most}.", field)
        if not truncation:
            raise self._too_long(field, f"more than {self._context}")
        return clipped

    def _cut_text(self, text: str, tokens: int, from_end: bool) -> str:
        if len(self._ids(text)) <= tokens:
            return text
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        spans = encoded["offset_mapping"]
        return text[spans[-tokens][0] :] if from_end else text[: spans[tokens - 1][1]]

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
        ids = self._frames[1, True].around([self._ids(prompt)]).token_ids
        return len(ids) - (ids[-1] in self._tokenizer.all_special_ids)

    def _with_template(self, texts: list[str], prompt: str, truncation: Truncation | None, field: str) -> TokenizedText:
        """A cut keeps what the template puts after the last text: the tokens with which any two results end."""
        try:
            ids = self._tokenize(self._render(texts, prompt))
            other = self._ids(self._render(["yes"] * len(texts), prompt))
            another = self._ids(self._render(["one two"] * len(texts), prompt))
        except TemplateError as error:
            raise InvalidRequest(f"The model's chat template refuses `{field}`: {error}", field) from None
        closing = len(os.path.commonprefix([ids[::-1], other[::-1], another[::-1]]))  # noqa: RUF071 (not of paths)
        end = len(ids) - closing
        return self._fit(Frame([[], ids[end:]]), [ids[:end]], truncation, field)

    def _render(self, texts: list[str], prompt: str) -> str:
        turns = [("system", prompt)] if prompt else []
        turns += zip(("query", "document") if len(texts) == 2 else ("user",), texts, strict=True)
        messages = [{"role": role, "content": content} for role, content in turns]
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **self._config.template_arguments)

    def _template_shows_pairs(self) -> bool:
        """A template that was written for chats may drop the roles of a pair, or refuse them."""
        texts = ["the first text", "the second text"]
        try:
            return all(text in self._render(texts, "") for text in texts)
        except TemplateError:
            return False

    def _too_long(self, field: str, count: int | str) -> ContextTooLong:
        limit = f"this model's maximum context length is {self._context}"
        return ContextTooLong(f"`{field}` has {count} tokens, but {limit}. {_HOW_TO_TRUNCATE}", field)
