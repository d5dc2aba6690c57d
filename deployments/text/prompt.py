"""Turns a request's string, token ids or chat into the tokens that the model reads."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deployments.config import ToolFormat
from deployments.protocol import Chat, Media, Request, Span
from deployments.protocol.errors import ContextTooLong, InvalidRequest
from deployments.text.history import text_of
from deployments.text.markers import Thinking
from deployments.text.placeholders import Placeholders
from deployments.text.template import ChatTemplate
from deployments.text.vocabulary import Vocabulary

SURROGATE = re.compile("[\ud800-\udfff]")
HUGE_CHARACTERS = 2**16  # a longer text may be tokenized in part first
# A tokenizer may fold any run of spaces into one token, so no excerpt proves such a text too long. Its length does.
MOST_CHARACTERS, MOST_PER_TOKEN = 2**21, 64
SEAM_TOKENS = 256  # near a cut, tokens may differ from those of the whole text


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    thinking: Thinking | None = None  # None: the reply is all text, markers included
    continued: bool = True  # the reply goes on from the prompt's last word, and is not a new turn


def well_formed(text: str) -> str:
    """JSON can carry half of a surrogate pair, which has no UTF-8. Like a browser, we read it as U+FFFD."""
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)


class PromptEncoder:
    def __init__(self, tokenizer: Any, processor: Any | None, vocabulary: Vocabulary, tool_format: ToolFormat) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._placeholders = Placeholders(processor, vocabulary)
        self.template = ChatTemplate(tokenizer, processor, self._placeholders.by_kind, tool_format)

        # A fast tokenizer changes its own state when a call's truncation or padding differs from the last call's, which
        # fails ("Already borrowed") if another thread is using it. These first calls turn both off permanently.
        bare, framed = self._ids("a"), tokenizer.encode("a")
        start = next(index for index in range(len(framed)) if framed[index : index + len(bare)] == bare)
        self._opening, self._closing = framed[:start], framed[start + len(bare) :]

    def encode(self, request: Request, media: Sequence[Media], context: int | None) -> Prompt:
        prompt = request.prompt
        if isinstance(prompt, str):
            return Prompt(self._encode_text(prompt, media, request, context, framed=request.add_special_tokens))
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt, media, request, context)
        if wrong := [token_id for token_id in prompt if not 0 <= token_id < self._vocabulary.size]:
            raise InvalidRequest(
                f"token id {wrong[0]} is outside this model's vocabulary of {self._vocabulary.size}", "prompt"
            )
        self._placeholders.check_ids(prompt, media)
        if not prompt:
            raise InvalidRequest("the prompt is empty", "prompt")
        return Prompt(self._fit(prompt, request, framed=False))

    def tokenize(self, text: str, add_special_tokens: bool) -> list[Span]:
        text = well_formed(text)
        if not self._tokenizer.is_fast:
            raise InvalidRequest("this model's tokenizer cannot tell where its tokens lie in a text")
        places = self._places(text)
        if add_special_tokens:
            opening, closing = self._missing_frame([token_id for token_id, _ in places])
            places = [*((each, (0, 0)) for each in opening), *places, *((each, (0, 0)) for each in closing)]
        return [Span(token_id, text[start:stop], start, stop) for token_id, (start, stop) in places]

    def _encode_chat(self, chat: Chat, media: Sequence[Media], request: Request, context: int | None) -> Prompt:
        text = self.template.render(chat)
        if not chat.templated:
            return Prompt(self._encode_text(text, media, request, context, framed=request.add_special_tokens))
        continued = bool(chat.template_arguments.get("continue_final_message"))
        # As in transformers: a tokenizer's template writes every special token itself, while a processor's may not.
        bos = self._tokenizer.bos_token
        framed = not self.template.source or (self.template.from_processor and not (bos and text.startswith(bos)))
        thinking = None
        if chat.structured and self.template.source:
            thinking = self.template.markers.state_after(text, text_of(chat.messages[-1], {}) if continued else "")
        return Prompt(self._encode_text(text, media, request, context, framed), thinking, continued)

    def _encode_text(
        self, text: str, media: Sequence[Media], request: Request, context: int | None, framed: bool
    ) -> list[int]:
        text, spans = self._placeholders.fill(well_formed(text), media)
        if request.truncate and not spans and request.truncate <= (context or request.truncate):
            text = self._excerpt_longer_than(request.truncate, text, request.truncation_side) or text
        elif context and self._is_far_too_long(text, context):
            raise ContextTooLong(
                f"This model's maximum context length is {context} tokens. However, the prompt has more than that, "
                f"in {len(text)} characters.",
                "prompt",
            )
        if spans and request.truncate:
            places = self._places(text)
            pinned = [index for index, (_, at) in enumerate(places) if at[1] > spans[0][0] and at[0] < spans[-1][1]]
            return self._fit([token_id for token_id, _ in places], request, framed, range(pinned[0], pinned[-1] + 1))
        if token_ids := self._fit(self._ids(text), request, framed):
            return token_ids
        if self._tokenizer.bos_token_id is None:
            raise InvalidRequest("the prompt is empty, and this model has no token to start a text with", "prompt")
        return [self._tokenizer.bos_token_id]

    def _is_far_too_long(self, text: str, context: int) -> bool:
        most = max(MOST_CHARACTERS, MOST_PER_TOKEN * context)
        return len(text) > most or self._excerpt_longer_than(context, text, "right") is not None

    def _excerpt_longer_than(self, count: int, text: str, cut_side: str) -> str | None:
        """Returns a prefix or suffix of a huge text with well over `count` tokens, or None if none is found.

        Tokenizing the whole text could take gigabytes of memory.
        """
        bos = self._tokenizer.bos_token or ""
        opening = bos if text.startswith(bos) else ""  # truncation on the left must keep the BOS token
        size = max(HUGE_CHARACTERS, 6 * count)  # prose has about four characters to a token
        while size < len(text):
            part = opening + text[-size:] if cut_side == "left" else text[:size]
            if len(self._ids(part)) > count + SEAM_TOKENS:
                return part
            size *= 2
        return None

    def _fit(self, token_ids: list[int], request: Request, framed: bool, pinned: range = range(0)) -> list[int]:
        """Adds the tokenizer's special tokens if `framed`, and truncates between them. `pinned` tokens must stay."""
        opening, closing = self._missing_frame(token_ids) if framed else ([], [])
        token_ids = [*opening, *token_ids, *closing]
        excess = len(token_ids) - (request.truncate or len(token_ids))
        if excess <= 0:
            return token_ids
        absent_opening, absent_closing = self._missing_frame(token_ids)
        first = len(self._opening) - len(absent_opening)
        last = len(token_ids) - len(self._closing) + len(absent_closing)
        if excess > last - first:
            raise InvalidRequest(f"truncate={request.truncate} leaves no room for the special tokens", "truncate")
        start, stop = (first, first + excess) if request.truncation_side == "left" else (last - excess, last)
        if pinned and start < pinned.stop + len(opening) and stop > pinned.start + len(opening):
            raise InvalidRequest(
                f"truncating the prompt's {len(token_ids)} tokens to {request.truncate} would cut an image or a video",
                "truncate",
            )
        return token_ids[:start] + token_ids[stop:]

    def _missing_frame(self, token_ids: list[int]) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer adds before and after a text, except those that it already has."""
        opened = token_ids[: len(self._opening)] == self._opening
        closed = token_ids[len(token_ids) - len(self._closing) :] == self._closing
        return [] if opened else self._opening, [] if closed else self._closing

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _places(self, text: str) -> list[tuple[int, tuple[int, int]]]:
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return list(zip(encoded["input_ids"], encoded["offset_mapping"], strict=True))
