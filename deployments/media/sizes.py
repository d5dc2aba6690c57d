"""The sizes that are decoded, and the sizes that a processor is given."""

import math

from deployments.config import Limits
from deployments.protocol.errors import InvalidRequest

Size = tuple[int, int]  # width, height

# Qwen's processors refuse anything thinner, and those that enlarge the short side would need memory without bound.
_ASPECT_RATIO = 200
_SIDE = 1_000_000  # as in libpng: a row costs memory of its own, however short, and is never split, however long


def check_pixels(size: Size, limits: Limits) -> None:
    width, height = size
    if width * height > limits.pixels:
        raise InvalidRequest(f"{width}x{height} is more than {limits.pixels} pixels (limits.pixels)")
    if max(size) > _SIDE:
        raise InvalidRequest(f"{width}x{height} has a side of more than {_SIDE} pixels")


def fit(size: Size, pixels: int) -> Size:
    """`size` itself, unless it has more than `pixels` or is too thin. No side grows."""
    scale = min(1.0, math.sqrt(pixels / math.prod(size)))
    width, height = (max(1, int(side * scale)) for side in size)
    return min(width, height * _ASPECT_RATIO), min(height, width * _ASPECT_RATIO)
