import struct
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms

from deployments.config import Limits
from deployments.media.images import decode_image
from deployments.protocol.errors import InvalidRequest
from tests.media.samples import (
    BLUE,
    QUARTERS,
    RED,
    WHITE,
    colours_of_quarters,
    encode,
    noise,
    quarters,
    transparent_png,
    video,
)

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "HEIF", "AVIF", "JPEG2000", "PPM"]
# How a camera stores an upright scene under each EXIF orientation.
STORED = {
    1: lambda scene: scene,
    2: np.fliplr,
    3: lambda scene: np.rot90(scene, 2),
    4: np.flipud,
    5: lambda scene: scene.swapaxes(0, 1),
    6: np.rot90,
    7: lambda scene: np.rot90(scene, 2).swapaxes(0, 1),
    8: lambda scene: np.rot90(scene, -1),
}


def decode(data, **limits):
    image = decode_image(data, Limits(**limits))
    assert image.mode == "RGB"
    return image


def colour(image, format="PNG", **options):
    return decode(encode(image, format, **options)).getpixel((0, 0))


def flat(mode, value):
    return Image.new(mode, (16, 16), value)


@pytest.mark.parametrize("format", FORMATS)
def test_formats(format):
    np.testing.assert_allclose(colours_of_quarters(decode(encode(quarters(), format))), QUARTERS, atol=8)


def test_an_ordinary_image_keeps_its_exact_pixels():
    image = noise((2500, 1800))  # more than one band
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert decode(encode(image, "TIFF", icc_profile=profile)).tobytes() == image.tobytes()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_orientation(format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(STORED[orientation](np.asarray(quarters())))
    image = decode(encode(stored, format, exif=exif.tobytes()))
    assert image.size == (96, 64)
    assert ExifTags.Base.Orientation not in image.getexif()
    np.testing.assert_allclose(colours_of_quarters(image), QUARTERS, atol=8)


def test_damaged_metadata_is_ignored():
    assert colour(flat("RGB", RED), exif=b"Exif\0\0nonsense", icc_profile=b"nonsense") == RED


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "HEIF", "AVIF", "GIF"])
def test_black_on_transparent_black_is_on_white(format):
    image = Image.new("RGBA", (64, 64))
    image.paste((0, 0, 0, 255), (0, 0, 32, 64))
    expected = [(0, 0, 0), WHITE] * 2
    np.testing.assert_allclose(colours_of_quarters(decode(encode(image, format))), expected, atol=3)


def test_every_kind_of_transparency():
    palette = flat("P", 1)
    palette.putpalette([*RED, *BLUE])
    assert colour(palette) == BLUE
    assert colour(palette, transparency=1) == WHITE
    assert colour(palette, transparency=b"\xff\x80") == (127, 127, 255)
    assert colour(flat("LA", (0, 128))) == (127, 127, 127)
    assert colour(flat("RGB", RED), transparency=RED) == WHITE
    assert colour(flat("L", 7), transparency=7) == WHITE
    assert colour(flat("I;16", 700), transparency=700) == WHITE


@pytest.mark.parametrize(
    ("mode", "value", "format"),
    [
        *[("I;16", 32768, format) for format in ("PNG", "TIFF", "PPM", "JPEG2000", "HEIF")],
        ("I;16B", 32768, "TIFF"),
        ("I", 32768, "TIFF"),
        ("F", 0.5, "TIFF"),
    ],
)
def test_deep_grey_is_mid_grey(mode, value, format):
    assert colour(flat(mode, value), format) == pytest.approx((128,) * 3, abs=1)


def test_a_dark_deep_image_stays_dark():
    assert colour(flat("I;16", 255)) == colour(flat("I;16", 255), "PPM") == (1, 1, 1)


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk(format):
    assert colour(flat("CMYK", (0, 255, 255, 0)), format) == pytest.approx(RED, abs=2)


def test_lab():
    lab = flat("RGB", (200, 60, 40)).convert("LAB")
    assert colour(lab, "TIFF") == pytest.approx((200, 60, 40), abs=3)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF", "HEIF", "AVIF"])
def test_an_icc_profile_is_applied(format):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_is_blue = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    assert colour(flat("RGB", RED), format, icc_profile=red_is_blue) == pytest.approx(BLUE, abs=6)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF", "HEIF", "MPO", "TIFF"])
def test_the_first_of_several_pictures(format):
    shown = colour(flat("RGB", RED), format, save_all=True, append_images=[flat("RGB", BLUE)])
    assert shown == pytest.approx(RED, abs=6)


def test_a_fax_has_its_true_shape():
    image = decode(encode(Image.new("1", (408, 98), 1), "TIFF", compression="group4", dpi=(204, 98)))
    assert (image.size, image.getpixel((0, 0))) == ((196, 98), WHITE)


def test_a_large_image_is_reduced_on_request():
    image = decode_image(encode(quarters((3000, 2000)), "JPEG"), Limits(), keep_pixels=700_000)
    assert image.size == (1000, 667)
    np.testing.assert_allclose(colours_of_quarters(image), QUARTERS, atol=3)


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>', "is SVG"),
        (b"%PDF-1.7\n", "is PDF"),
        (b"\n<!DOCTYPE html><p><svg/>", "is HTML"),
        (b"\xff\x0a\xfa\x1f", "is JPEG XL"),
        *[(encode(quarters(), name), f"is {name}") for name in ("ICO", "TGA", "PCX", "QOI", "DDS")],
        (encode(quarters(), "EPS"), "is PostScript"),
        (video([quarters()]), "is MP4"),
        (b"hello", "unknown format that begins with the bytes 68 65 6c 6c 6f"),
        (b"", "empty"),
        (encode(noise(), "JPEG")[:1500], "JPEG image is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_format(data, name):
    with pytest.raises(InvalidRequest, match=name):
        decode(data)


@pytest.mark.parametrize("format", FORMATS)
def test_the_limit_on_pixels_is_exact(format):
    data = encode(quarters(), format)
    assert decode(data, pixels=96 * 64).size == (96, 64)
    with pytest.raises(InvalidRequest, match=r"96x64 .*limits\.pixels"):
        decode(data, pixels=96 * 64 - 1)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 60_000])
def test_a_declared_size_is_refused_before_decoding(side):
    gif = encode(quarters(), "GIF")
    for data in (transparent_png(side, side, rows=1), gif[:6] + struct.pack("<HH", side, side) + gif[10:]):
        with pytest.raises(InvalidRequest, match=r"limits\.pixels"):
            decode(data)


def test_an_endless_side_is_refused():
    with pytest.raises(InvalidRequest, match="has a side of more than"):
        decode(transparent_png(1, 100_000_000, rows=1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_file_is_decoded_or_refused(format, damage):
    data = bytearray(encode(quarters((16, 16)), format))
    for position, value in damage:
        data[position % len(data)] = value
    with suppress(InvalidRequest):
        assert decode(bytes(data), pixels=10**6).width > 0


def test_decoding_needs_no_torch():
    check = "import sys, deployments.media.images; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
