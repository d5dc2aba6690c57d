"""The bytes of every token, read from the tokenizer once so that the engine's thread never has to call it."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from deployments.protocol import Token

BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
BYTE_LEVEL = {character: byte for byte, character in bytes_to_unicode().items()}


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.ids: dict[str, int] = tokenizer.get_vocab()
        self.size = max(self.ids.values()) + 1
        self.special = frozenset(
            token_id
            for token_id in {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
            if token_id is not None and not tokenizer.decode([token_id], skip_special_tokens=True)
        )

        anchor = "a" if "a" in self.ids else min(name for name in self.ids if name.isalnum())
        read = _reader_between(anchor, tokenizer.convert_tokens_to_string)
        self.raw = [b""] * self.size
        for name, token_id in self.ids.items():
            self.raw[token_id] = name.encode() if token_id in self.special else read(name)

        # SentencePiece starts every text with a space, which its decoder takes off again.
        probe = tokenizer.encode("a .", add_special_tokens=False)
        plain = tokenizer.decode(probe, clean_up_tokenization_spaces=False)
        self.drops_first_space = self.join(probe).startswith(b" ") and not plain.startswith(" ")
        self.tidy: Callable[[str], str] | None = (
            tokenizer.clean_up_tokenization if tokenizer.decode(probe) != plain else None
        )

    def token(self, token_id: int) -> Token:
        raw = self.raw[token_id] if 0 <= token_id < self.size else b""
        return Token(token_id, raw, token_id in self.special)

    def join(self, token_ids: Iterable[int]) -> bytes:
        return b"".join(self.raw[token_id] for token_id in token_ids)

    def special_in(self, text: str) -> dict[int, bytes]:
        """The id and the bytes of each special token that occurs in the text."""
        encoded = text.encode()
        return {each: raw for each in self.special if each < self.size and (raw := self.raw[each]) and raw in encoded}

    def spell(self, markers: Iterable[str]) -> dict[int, bytes]:
        """The id and the bytes of each marker that is one token."""
        return {self.ids[marker]: marker.encode() for marker in markers if marker in self.ids}


def _reader_between(anchor: str, to_string: Callable[[list[str]], str]) -> Callable[[str], bytes]:
    """Decoders treat a text's first and last token specially, so each token is decoded between two anchor tokens."""
    head = len(to_string([anchor]))
    tail = len(to_string([anchor, anchor])) - head

    def read(name: str) -> bytes:
        text = to_string([anchor, name, anchor])[head:-tail]
        if not text and len(name) == 1 and "\x80" <= name <= "\xff":  # ByT5, whose decoder skips a lone byte
            return name.encode("latin-1")
        if "\ufffd" in text:  # a part of a character
            if match := BYTE_FALLBACK.fullmatch(name):
                return bytes.fromhex(match[1])
            if all(character in BYTE_LEVEL for character in name):
                return bytes(BYTE_LEVEL[character] for character in name)
        return text.encode()

    return read
