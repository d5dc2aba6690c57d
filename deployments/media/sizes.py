"""Limits on the dimensions of images that are decoded, and of those that are passed to a processor."""

import math

from deployments.config import Limits
from deployments.protocol.errors import InvalidRequest

Size = tuple[int, int]  # width, height

# Qwen's processors refuse a more extreme aspect ratio, and processors that enlarge the short side would need unbounded
# memory.
_ASPECT_RATIO = 200
# The longest side, as in libpng. Every row has a memory overhead however short it is, and a long row is never processed
# in parts.
_SIDE = 1_000_000


def check_pixels(size: Size, limits: Limits) -> None:
    width, height = size
    if width * height > limits.pixels:
        raise InvalidRequest(f"{width}x{height} is more than {limits.pixels} pixels (limits.pixels)")
    if max(size) > _SIDE:
        raise InvalidRequest(f"{width}x{height} has a side of more than {_SIDE} pixels")


def fit(size: Size, pixels: int) -> Size:
    """Shrinks `size` if it has more than `pixels` or too extreme an aspect ratio. No side is enlarged."""
    scale = min(1.0, math.sqrt(pixels / math.prod(size)))
    width, height = (max(1, int(side * scale)) for side in size)
    return min(width, height * _ASPECT_RATIO), min(height, width * _ASPECT_RATIO)
