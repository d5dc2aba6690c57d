import io
import struct
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from deployments.config import Limits
from deployments.media.clips import decode_frames
from deployments.media.video import decode_video
from deployments.protocol.errors import InvalidRequest
from tests.media.samples import (
    QUARTERS,
    RED,
    WHITE,
    colours_of_quarters,
    encode,
    frame_numbers,
    numbered_frames,
    quarters,
    video,
)


def ends_and_middle(frames, seconds):
    return sorted({0, frames // 2, frames - 1})


def decode(data, sample=ends_and_middle, **limits):
    return decode_video(data, sample, Limits(**limits), lambda: None)


def times(clip):
    return [tick / clip.ticks_per_second for tick in clip.ticks]


@pytest.mark.parametrize(
    ("format", "codec", "pixels"),
    [
        ("mp4", "libx264", "yuv420p"),
        ("mp4", "libx265", "yuv420p10le"),
        ("mp4", "libsvtav1", "yuv420p"),
        ("mov", "prores", "yuv422p10le"),
        ("webm", "libvpx", "yuv420p"),
        ("webm", "libvpx-vp9", "yuv420p"),
        ("matroska", "libx264", "yuv420p"),
        ("avi", "mjpeg", "yuvj420p"),
        ("avi", "mpeg4", "yuv420p"),
        ("avi", "libx264", "yuv420p"),
        ("mpegts", "libx264", "yuv420p"),
        ("mpeg", "mpeg2video", "yuv420p"),
        ("flv", "libx264", "yuv420p"),
    ],
)
def test_containers_and_codecs(format, codec, pixels):
    clip = decode(video(numbered_frames(25, (64, 64)), 25, format, codec, pixels))
    assert frame_numbers(clip.frames) == pytest.approx([0, 12, 24], abs=0 if codec == "libx264" else 1)
    assert times(clip) == pytest.approx([0, 0.48, 0.96])
    assert clip.seconds == pytest.approx(1)


def test_an_animated_gif_with_uneven_delays_and_transparency():
    frames = [Image.new("RGBA", (32, 32), colour) for colour in ((0, 0, 0, 0), "red", "blue")]
    clip = decode(encode(frames[0], "GIF", save_all=True, append_images=frames[1:], duration=[200, 1500, 300]))
    assert [tuple(frame[0, 0]) for frame in clip.frames] == [WHITE, RED, (0, 0, 255)]
    assert (times(clip), clip.seconds) == ([0, 0.2, 1.7], 2)


def test_times_are_true_at_a_variable_rate_and_after_a_late_start():
    clip = decode(video(numbered_frames(5), format="matroska", times=[3000, 3100, 3200, 8000, 12500]))
    assert (frame_numbers(clip.frames), times(clip)) == ([0, 2, 4], [0, 0.2, 9.5])


def test_one_frame():
    clip = decode(video([quarters()]))
    assert (clip.frames.shape, times(clip)) == ((1, 64, 96, 3), [0])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_rotation(turns, mirrored):
    scene = np.asarray(quarters())
    stored = Image.fromarray(np.rot90(np.fliplr(scene) if mirrored else scene, -turns))
    clip = decode(video([stored], adjust=lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored)))
    assert clip.frames.shape == (1, 64, 96, 3)
    np.testing.assert_allclose(colours_of_quarters(clip.frames[0]), QUARTERS, atol=6)


def test_pixels_that_are_not_square():
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    assert decode(video([quarters((64, 64))], adjust=widen)).frames.shape == (1, 64, 96, 3)


def tagged(yuv, **tags):
    def adjust(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    planes = np.broadcast_to(np.array(yuv, np.uint8)[:, None, None], (3, 32, 32))
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(planes), "yuv444p")
    return tuple(
        decode(video([frame], format="matroska", codec="ffv1", pixels="yuv444p", adjust=adjust))
        .frames[0, 0, 0]
        .tolist()
    )


def test_the_colour_matrix_and_range_are_honoured():
    assert tagged((63, 102, 240), colorspace=1) == pytest.approx(RED, abs=2)  # BT.709
    assert tagged((20, 128, 128), color_range=ColorRange.JPEG) == (20, 20, 20)


def test_hdr_is_not_washed_out():
    """BT.709's red at HLG's reference level, which untreated is the dull (181, 68, 33)."""
    tags = {"colorspace": 9, "color_primaries": ColorPrimaries.BT2020, "color_trc": ColorTrc.ARIB_STD_B67}
    red, green, blue = tagged((98, 99, 179), **tags)
    assert red > 200 and green < 35 and blue < 35


def test_a_header_that_overstates_the_frames():
    data = bytearray(video(numbered_frames(20), format="avi", codec="mjpeg", pixels="yuvj420p"))
    for chunk, offset in ((b"avih", 24), (b"strh", 40)):
        struct.pack_into("<I", data, data.index(chunk) + offset, 100_000)
    assert av.open(io.BytesIO(data)).streams.video[0].frames == 100_000
    clip = decode(bytes(data))
    assert (frame_numbers(clip.frames), times(clip), clip.seconds) == ([0, 10, 19], [0, 1, 1.9], 2)


def test_a_file_that_is_cut_short(tmp_path):
    data = video(numbered_frames(40), codec="mjpeg", pixels="yuvj420p", movflags="frag_keyframe+empty_moov")
    clip = decode(data[: len(data) // 2])
    numbers = frame_numbers(clip.frames)
    assert len(numbers) == 3 and 15 < numbers[-1] < 25
    assert times(clip) == pytest.approx([number / 10 for number in numbers])


def test_packets_that_give_no_frame():
    data = bytearray(video(numbered_frames(20), format="avi", codec="mjpeg", pixels="yuvj420p"))
    for packet in list(av.open(io.BytesIO(data)).demux())[12:20]:
        start = data.rindex(bytes(packet))
        data[start : start + packet.size] = b"\x01" * packet.size
    clip = decode(bytes(data))
    assert (frame_numbers(clip.frames), times(clip), clip.seconds) == ([0, 6, 11], [0, 0.6, 1.1], 1.2)


def test_limits():
    data = video(numbered_frames(20))
    assert decode(data, video_seconds=2, pixels=64 * 48).seconds == 2
    with pytest.raises(InvalidRequest, match=r"limits\.video_seconds"):
        decode(data, lambda *_: pytest.fail("refused only after decoding"), video_seconds=1.5)
    with pytest.raises(InvalidRequest, match=r"limits\.pixels"):
        decode(data, pixels=64 * 48 - 1)
    with pytest.raises(InvalidRequest, match=r"limits\.pixels"):
        decode(video(numbered_frames(1, (1280, 720))), pixels=1000)


def test_the_frames_share_a_budget_of_pixels(monkeypatch):
    monkeypatch.setattr("deployments.media.video.CLIP_PIXELS", 3 * 48 * 32)
    clip = decode(video([quarters()] * 9))
    assert clip.frames.shape == (3, 32, 48, 3)
    np.testing.assert_allclose(colours_of_quarters(clip.frames[2]), QUARTERS, atol=6)


def test_no_playlist_is_followed(tmp_path):
    (local := tmp_path / "local.ts").write_bytes(video(numbered_frames(5), format="mpegts"))
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{local}\n#EXT-X-ENDLIST\n".encode()
    concat = f"ffconcat version 1.0\nfile '{local}'\n".encode()
    for data, cause in ((hls, "HLS playlist"), (concat, "FFmpeg playlist"), (b"OggS\n" + hls, "damaged")):
        with pytest.raises(InvalidRequest, match=cause):
            decode(data)


def test_what_is_no_video():
    with pytest.raises(InvalidRequest, match="is PNG, which is not a supported video format"):
        decode(encode(quarters()))
    with pytest.raises(InvalidRequest, match=r"codec \(huffyuv\) is not supported"):
        decode(video([quarters()], format="avi", codec="huffyuv", pixels="yuv422p"))
    with av.open(file := io.BytesIO(), "w", format="matroska") as container:
        stream = container.add_stream("pcm_s16le", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), "s16", "mono")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame))
    with pytest.raises(InvalidRequest, match="no video stream"):
        decode(file.getvalue())


@pytest.mark.parametrize(
    "data", [video(numbered_frames(6), format=name) for name in ("mp4", "matroska", "avi")], ids=len
)
@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 10**4), st.integers(0, 255)), min_size=1, max_size=6))
def test_a_damaged_file_is_decoded_or_refused(data, damage):
    data = bytearray(data)
    for position, value in damage:
        data[position % len(data)] = value
    with suppress(InvalidRequest):
        clip = decode(bytes(data), pixels=10**6)
        assert len(clip.frames) == len(clip.ticks) > 0


def test_a_list_of_frames_of_several_sizes():
    images = [encode(quarters()), encode(quarters((192, 128)), "JPEG"), encode(Image.new("RGB", (10, 10), RED))]
    clip = decode_frames(images, 0.5, Limits(), lambda: None)
    assert (clip.frames.shape, times(clip), clip.seconds) == ((3, 64, 96, 3), [0, 2, 4], 6)
    np.testing.assert_allclose(colours_of_quarters(clip.frames[1]), QUARTERS, atol=6)
    assert [tuple(clip.frames[2, 32, x]) for x in (5, 48)] == [(0, 0, 0), RED]
    with pytest.raises(InvalidRequest, match="frame 2: the image is PDF"):
        decode_frames([images[0], b"%PDF"], 1, Limits(), lambda: None)
