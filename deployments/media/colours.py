"""Converts an image in any of Pillow's modes to sRGB, with transparent areas on a white background."""

import io

import numpy as np
from PIL import ExifTags, Image, ImageCms

_DEEP_GREY = ("I", "I;16", "I;16B", "I;16L", "F")
_GREY = ("1", "L", "LA", *_DEEP_GREY)


class Colours:
    """Reads an image's colour profile and value range once, and can then convert any crop of that image."""

    def __init__(self, image: Image.Image) -> None:
        self._mode = "L" if image.mode in _GREY else "CMYK" if image.mode == "CMYK" else "RGB"
        self._levels = _black_and_white(image) if image.mode in _DEEP_GREY else None
        self._transform = _to_srgb(image.info.get("icc_profile"), self._mode)

    def convert(self, part: Image.Image) -> Image.Image:
        alpha = None
        if self._levels:
            part, alpha = _to_eight_bits(part, *self._levels)
        elif part.has_transparency_data:
            part = part.convert("RGBA")
            alpha = part.getchannel("A")
        part = part.convert(self._mode)
        part = self._transform.apply(part) if self._transform else part.convert("RGB")
        return on_white(part, alpha) if alpha else part


def on_white(image: Image.Image, alpha: Image.Image) -> Image.Image:
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def _black_and_white(image: Image.Image) -> tuple[float, float]:
    """The values that stand for black and for white in a greyscale image of more than 8 bits.

    Pillow's own conversion clips at 255, which turns nearly all such images white.
    """
    tags = getattr(image, "tag_v2", {})
    if image.mode in ("I", "F"):  # these modes have no fixed range: use the smallest usual one that fits
        values = np.asarray(image)
        finite = np.isfinite(values)
        low, high = float(values.min(initial=0, where=finite)), float(values.max(initial=0, where=finite))
        usual = (1, 255, 65535) if image.mode == "F" else (65535,) if image.format == "PPM" else (255, 65535)
        return low, next((white for white in usual if high <= white), high)
    white = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    return (white, 0) if tags.get(ExifTags.Base.PhotometricInterpretation) == 0 else (0, white)


def _to_eight_bits(part: Image.Image, black: float, white: float) -> tuple[Image.Image, Image.Image | None]:
    values = np.asarray(part)
    levels = np.nan_to_num((values.astype(np.float32) - black) / (white - black)).clip(0, 1)
    transparent = part.info.get("transparency")
    alpha = None if transparent is None else Image.fromarray(values != transparent)
    return Image.fromarray((levels * 255).round().astype(np.uint8)), alpha


def _to_srgb(icc_profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    if not icc_profile:
        return None
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, TypeError, ImageCms.PyCMSError):
        return None  # viewers, too, ignore a profile that is damaged or is for another colour space
