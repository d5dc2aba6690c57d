"""Replaces each image or video placeholder in a rendered prompt with the processor's expansion for that item."""

from collections.abc import Sequence
from typing import Any, get_args

from deployments.protocol import Media, MediaKind
from deployments.protocol.errors import InvalidRequest
from deployments.text.vocabulary import Vocabulary


class Placeholders:
    def __init__(self, processor: Any | None, vocabulary: Vocabulary) -> None:
        self._processor = processor
        self.by_kind: dict[str, str] = {
            kind: str(token) for kind in get_args(MediaKind) if (token := getattr(processor, f"{kind}_token", None))
        }
        # The model inserts an image's or a video's embeddings wherever it sees one of these tokens. In Gemma 3, this
        # token differs from the placeholder in the chat template.
        filled = [getattr(getattr(processor, "tokenizer", None), f"{kind}_token", None) for kind in self.by_kind]
        self._reserved = {
            name: vocabulary.ids[name]
            for name in map(str, [*self.by_kind.values(), *filter(None, filled)])
            if name in vocabulary.ids
        }

    def fill(self, text: str, media: Sequence[Media]) -> tuple[str, list[tuple[int, int]]]:
        """Returns the text with its placeholders expanded, and where each item starts and stops in that text."""
        replacements = {kind: [item.replacement for item in media if item.kind == kind] for kind in get_args(MediaKind)}
        expected = dict.fromkeys(self._reserved, 0)
        for kind, items in replacements.items():
            if items and kind not in self.by_kind:
                raise InvalidRequest(f"this model takes no {kind}")
            if items:
                expected[self.by_kind[kind]] = len(items)
        for name, count in expected.items():
            if (found := text.count(name)) != count:
                raise InvalidRequest(
                    f"'{name}' marks the place of an image or a video for this model and cannot be used as text: "
                    f"the prompt has {found}, and the media sent need {count}"
                )
        if not media or self._processor is None:
            return text, []
        (text,), (places,) = self._processor.get_text_with_replacements(
            [text], replacements["image"], replacements["video"]
        )
        return text, [place["new_span"] for place in places]

    def check_ids(self, token_ids: list[int], media: Sequence[Media]) -> None:
        if media:
            raise InvalidRequest("a prompt of token ids cannot come with images or video", "prompt")
        for name, token_id in self._reserved.items():
            if token_id in token_ids:
                raise InvalidRequest(f"token {token_id} ('{name}') marks the place of an image or a video", "prompt")
