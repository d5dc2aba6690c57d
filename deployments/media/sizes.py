"""The sizes that are decoded, and the sizes that a processor is given."""

import math

from deployments.config import Limits
from deployments.errors import InvalidRequest

Size = tuple[int, int]  # width, height

# Qwen's processors refuse anything thinner, and those that enlarge the short side would need memory without bound.
_ASPECT_RATIO = 200


def check_pixels(size: Size, limits: Limits) -> None:
    width, height = size
    if width * height > limits.pixels:
        raise InvalidRequest(f"{width}x{height} is more than {limits.pixels} pixels (limits.pixels)")


def fit(size: Size, pixels: int) -> Size:
    """`size` itself, unless it has more than `pixels` or is too thin. No side grows."""
    scale = min(1.0, math.sqrt(pixels / math.prod(size)))
    width, height = (max(1, int(side * scale)) for side in size)
    return min(width, height * _ASPECT_RATIO), min(height, width * _ASPECT_RATIO)
