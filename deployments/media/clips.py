"""The frames sampled from a video for the model, with their timestamps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import ImageOps

from deployments.config import Limits
from deployments.media.images import decode_image
from deployments.media.sizes import fit
from deployments.protocol.errors import InvalidRequest

# The most pixels in all of a clip's frames together: 64 frames of 720p, which is more than the processors keep.
CLIP_PIXELS = 2**26


@dataclass(frozen=True)
class Clip:
    frames: np.ndarray  # [frames, height, width, 3], uint8
    ticks: list[int]  # each frame's time since the video's start
    ticks_per_second: float
    seconds: float  # of the whole video


def check_seconds(seconds: float, limits: Limits) -> None:
    if seconds > limits.video_seconds:
        raise InvalidRequest(f"the video is longer than {limits.video_seconds:g} seconds (limits.video_seconds)")


def decode_frames(images: Sequence[bytes], fps: float, limits: Limits, checkpoint: Callable[[], None]) -> Clip:
    """Makes a clip from a list of images. Those whose size differs from the first's are scaled and padded to match."""
    check_seconds(len(images) / fps, limits)
    pixels = CLIP_PIXELS // len(images)
    frames: list[np.ndarray] = []
    for number, data in enumerate(images, 1):
        checkpoint()
        try:
            image = decode_image(data, limits, 4 * pixels)
        except InvalidRequest as error:
            raise InvalidRequest(f"frame {number}: {error}") from error
        if not frames:
            shape, size = image.size, fit(image.size, pixels)
        frames.append(np.asarray(image.resize(size) if image.size == shape else ImageOps.pad(image, size)))
    return Clip(np.stack(frames), list(range(len(frames))), fps, len(frames) / fps)
