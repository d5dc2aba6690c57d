"""Images and videos made on the spot."""

import base64
import io
import struct
import zlib
from fractions import Fraction

import av
import numpy as np
from PIL import Image

RED, GREEN, BLUE, YELLOW, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0), (255, 255, 255)
QUARTERS = [RED, GREEN, BLUE, YELLOW]


def quarters(size=(96, 64)):
    """Every turn and every mirror of it differs."""
    return Image.fromarray(np.array(QUARTERS, np.uint8).reshape(2, 2, 3)).resize(size, Image.Resampling.NEAREST)


def colours_of_quarters(image):
    pixels = np.asarray(image).astype(int)
    height, width, _ = pixels.shape
    return np.array([pixels[height * y // 4, width * x // 4] for y in (1, 3) for x in (1, 3)])


def noise(size=(80, 60), seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def as_base64(data):
    return base64.b64encode(data).decode()


def transparent_png(width, height, rows=None):
    """Written without ever holding the picture. With fewer `rows` than `height`, it only declares its size."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    packer = zlib.compressobj(1)
    data = b"".join(packer.compress(bytes(1 + 4 * width)) for _ in range(height if rows is None else rows))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", data + packer.flush()) + chunk(b"IEND", b"")


def numbered_frames(count, size=(64, 48)):
    return [Image.new("RGB", size, (4 * number,) * 3) for number in range(count)]


def frame_numbers(frames):
    return [round(frame.mean() / 4) for frame in frames]


def video(frames, fps=10, format="mp4", codec="libx264", pixels="yuv420p", times=None, adjust=None, **options):
    """`times` are in milliseconds. `adjust` is given the stream before anything is written."""
    file = io.BytesIO()
    with av.open(file, "w", format=format, options=options) as container:
        stream = container.add_stream(codec, fps, options={"qp": "1"} if codec == "libx264" else {})
        (stream.width, stream.height), stream.pix_fmt = (frames[0].width, frames[0].height), pixels
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if adjust:
            adjust(stream)
        for number, image in enumerate(frames):
            frame = av.VideoFrame.from_image(image) if isinstance(image, Image.Image) else image
            frame.pts, frame.time_base = (times[number], Fraction(1, 1000)) if times else (number, 1 / Fraction(fps))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
