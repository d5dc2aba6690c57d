"""Where in a prompt its images and videos lie, and the arguments that a model takes for them."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from deployments.engine.batch import PlacedMedia
from deployments.protocol import Media
from deployments.protocol.errors import InvalidRequest

_TOKEN_TYPES = {"image": 1, "video": 2}


def place(config: Any, tokenizer: Any, prompt: list[int], media: Sequence[Media]) -> list[PlacedMedia]:
    """Each item takes as many of the prompt's placeholder tokens as its replacement holds, in order."""
    placeholders = {getattr(config, name, None) for name in ("image_token_id", "video_token_id")} - {None}
    if not placeholders:  # such a model finds its media by itself, in `generate`
        return [PlacedMedia(item, []) for item in media]
    spellings = tokenizer.convert_ids_to_tokens(list(placeholders))
    positions = [position for position, token in enumerate(prompt) if token in placeholders]
    placed, used = [], 0
    for item in media:
        count = sum(item.replacement.count(spelling) for spelling in spellings if spelling)
        placed.append(PlacedMedia(item, positions[used : used + count]))
        used += count
    if used != len(positions):
        raise InvalidRequest(f"the prompt holds {len(positions)} image or video tokens, but its media fill {used}")
    return placed


def media_inputs(model: Any, media: list[PlacedMedia], length: int, pixels: bool = True) -> dict[str, torch.Tensor]:
    """What the processor would have returned for all the media of a prompt of this length."""
    parts: defaultdict[str, list[torch.Tensor]] = defaultdict(list)
    types = torch.zeros(1, length, dtype=torch.long)
    for placed in media:
        types[0, placed.positions] = _TOKEN_TYPES[placed.media.kind]
        for name, array in placed.media.tensors.items():
            if pixels or not name.startswith("pixel_"):
                parts[name].append(torch.tensor(array))
    # Idefics and SmolVLM list a prompt's images along the second axis; all others along the first.
    axis = int(
        hasattr(model.base_model, "connector") and "pixel_values" in parts and parts["pixel_values"][0].ndim == 5
    )
    inputs = {name: _join(tensors, axis) for name, tensors in parts.items()}
    accepted = inspect.signature(model.forward).parameters
    return inputs | {name: types for name in ("mm_token_type_ids", "token_type_ids") if name in accepted}


def _join(tensors: list[torch.Tensor], axis: int) -> torch.Tensor:
    """Pads the other axes with zeros, as processors do."""
    largest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        gaps = [0 if index == axis else largest[index] - size for index, size in enumerate(tensor.shape)]
        padded.append(torch.nn.functional.pad(tensor, [edge for gap in reversed(gaps) for edge in (0, gap)]))
    return torch.cat(padded, dim=axis)
