"""Incremental detokenization: turns tokens into text one at a time, and never returns part of a character."""

import codecs
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from deployments.text.vocabulary import Vocabulary

CHARACTER_BYTES = 4
# transformers' `clean_up_tokenization` removes a space depending on at most three characters after it, so only an
# ending that matches this can still change.
UNTIDY_END = re.compile(r"(?: [^ ]{0,2})+\Z")


class Detokenizer:
    """`spelled` maps special tokens to their text; the other special tokens produce none.

    `context` holds the tokens of the prompt, if the reply continues its text.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        spelled: Mapping[int, bytes],
        context: Sequence[int],
        drop_first_space: bool,
        tidy: Callable[[str], str] | None,
    ) -> None:
        self._vocabulary = vocabulary
        self._spelled = spelled
        self._drop_space = drop_first_space
        self._tidy = tidy
        self._untidy = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        written = (token_id for token_id in reversed(context) if token_id not in vocabulary.special)
        for token_id in reversed(list(islice(written, CHARACTER_BYTES))):
            self._decode(token_id)

    def push(self, token_id: int) -> str:
        text = self._decode(token_id)
        if self._tidy is None:
            return text
        text = self._untidy + text
        cut = match.start() if (match := UNTIDY_END.search(text)) else len(text)
        self._untidy = text[cut:]
        return self._tidy(text[:cut])

    def finish(self, cut_off: bool) -> str:
        """Returns the remaining text.

        An incomplete last character is dropped if the length limit cut it off, and otherwise becomes U+FFFD.
        """
        text = self._untidy + ("" if cut_off else self._decoder.decode(b"", final=True))
        return self._tidy(text) if self._tidy else text

    def _decode(self, token_id: int) -> str:
        raw = self._spelled.get(token_id)
        if raw is None:
            if token_id >= self._vocabulary.size or token_id in self._vocabulary.special:
                return ""
            raw = self._vocabulary.raw[token_id]
        if self._drop_space:
            raw, self._drop_space = raw.removeprefix(b" "), False
        return self._decoder.decode(raw)
