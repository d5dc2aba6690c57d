"""Decodes a video file to a clip. Frame counts and times come from the packets and frames, never from the header."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import NoReturn

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from av.video.stream import VideoStream
from PIL import Image

from deployments.config import Limits
from deployments.media.clips import CLIP_PIXELS, Clip, check_seconds
from deployments.media.colours import on_white
from deployments.media.formats import decoder_for
from deployments.media.sizes import Size, check_pixels, fit
from deployments.protocol.errors import InvalidRequest

# Given a video's frame count and duration, returns the ascending indices of the frames to keep.
Sampler = Callable[[int, float], list[int]]

_DECODERS = (
    *("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mpeg2video", "mpeg1video", "msmpeg4", "msmpeg4v2"),
    *("h263", "flv", "theora", "prores", "mjpeg", "png", "gif", "qtrle", "ffv1", "rawvideo"),
)
_FASTEST_FPS = 240  # with `limits.video_seconds`, bounds the frames decoded even if timestamps are false
_USUAL_FPS = Fraction(25)  # for a stream that states no rate


@dataclass(frozen=True)
class _Extent:
    frames: int
    seconds: float


def decode_video(data: bytes, sample: Sampler, limits: Limits, checkpoint: Callable[[], None]) -> Clip:
    """Keeps only the sampled frames in memory, and downscales each as it is decoded."""
    name, demuxer = decoder_for(data, "video")
    video = _Video(data, demuxer, limits, checkpoint)
    try:
        promised = video.count_packets()
        clip, decoded = video.decode(promised, sample)
        if decoded.frames != promised.frames:  # some packets gave no frame: sample again from those that did
            clip, _ = video.decode(decoded, sample)
    except (av.FFmpegError, EOFError) as error:
        raise InvalidRequest(f"the {name} video is damaged or cut short: no frame of it decodes") from error
    return clip


@dataclass(frozen=True)
class _Video:
    data: bytes
    demuxer: str
    limits: Limits
    checkpoint: Callable[[], None]

    def count_packets(self) -> _Extent:
        """Refuses a video that is too long without decoding it."""
        with self._open() as stream:
            timeline = _Timeline(stream, self.limits)
            for packet in self._packets(stream):
                if not packet.is_discard:
                    timeline.add(packet.dts if packet.pts is None else packet.pts, packet.duration)
            return timeline.extent()

    def decode(self, expected: _Extent, sample: Sampler) -> tuple[Clip, _Extent]:
        wanted = set(sample(expected.frames, expected.seconds))
        kept: dict[int, np.ndarray] = {}
        reformatter = VideoReformatter()
        with self._open() as stream:
            timeline = _Timeline(stream, self.limits)
            for number, frame in enumerate(self._frames(stream)):
                check_pixels((frame.width, frame.height), self.limits)
                timeline.add(frame.pts, frame.duration)
                if number == 0:
                    size = fit(_shown_size(frame, stream), CLIP_PIXELS // len(wanted))
                    matrix = _display_matrix(frame)
                if number in wanted:
                    kept[number] = _upright(_pixels(frame, size, reformatter), matrix)
        decoded, ticks = timeline.extent(), timeline.ticks()
        frames = np.array(list(kept.values()))
        return Clip(frames, [ticks[number] for number in kept], float(1 / timeline.time_base), decoded.seconds), decoded

    @contextmanager
    def _open(self) -> Iterator[VideoStream]:
        # Opening may decode a frame to learn its size, so the decoders' own limits are set from the start.
        decoding = {"max_pixels": str(min(2 * self.limits.pixels + 2**16, 2**31 - 1))}  # FFmpeg counts its padding
        guards = {
            "protocol_whitelist": "none",
            "format_whitelist": self.demuxer,
            "codec_whitelist": ",".join(_DECODERS),
        }
        with av.open(
            io.BytesIO(self.data),
            "r",
            format=self.demuxer,
            options=decoding,
            container_options=guards,
            metadata_errors="ignore",
            io_open=_refuse_to_open,
        ) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, VideoStream) or stream.disposition & av.stream.Disposition.attached_pic:
                raise InvalidRequest("the file has no video stream")
            codec = stream.codec_context
            if codec is None or codec.name not in _DECODERS:
                raise InvalidRequest(f"the video's codec ({codec.name if codec else 'unknown'}) is not supported")
            check_pixels((codec.width, codec.height), self.limits)
            codec.options = decoding
            codec.thread_count = 2
            yield stream

    def _packets(self, stream: VideoStream) -> Iterator[av.Packet]:
        assert isinstance(stream.container, av.container.InputContainer)
        with suppress(av.FFmpegError):  # a file that is cut short ends here
            for packet in stream.container.demux(stream):
                self.checkpoint()
                if packet.size:
                    yield packet

    def _frames(self, stream: VideoStream) -> Iterator[av.VideoFrame]:
        for packet in self._packets(stream):
            with suppress(av.FFmpegError):  # players, too, skip a damaged packet
                yield from stream.decode(packet)
        with suppress(av.FFmpegError):
            yield from stream.decode(None)


class _Timeline:
    """Collects the frames' timestamps, in units of the stream's time base, and enforces `limits.video_seconds`."""

    def __init__(self, stream: VideoStream, limits: Limits) -> None:
        self._limits = limits
        self._fps = stream.average_rate or stream.guessed_rate or _USUAL_FPS
        self.time_base = stream.time_base or 1 / self._fps
        self._times: list[int] = []
        self._end = 0

    def add(self, time: int | None, duration: int | None) -> None:
        time = self._end if time is None else time
        end = time + (duration or max(1, round(1 / self._fps / self.time_base)))
        self._end = max(self._end, end) if self._times else end
        self._times.append(time)
        seconds = float(abs(time - self._times[0]) * self.time_base)
        check_seconds(max(seconds, len(self._times) / _FASTEST_FPS), self._limits)

    def ticks(self) -> list[int]:
        """The timestamps relative to the start, in presentation order.

        They need sorting because AVI gives each frame its packet's time instead of its presentation time.
        """
        times = sorted(self._times)
        return [time - times[0] for time in times]

    def extent(self) -> _Extent:
        if not self._times:
            raise EOFError
        seconds = (self._end - min(self._times)) * self.time_base
        nominal = len(self._times) / self._fps  # exact where the container has rounded the times to milliseconds
        return _Extent(len(self._times), float(nominal if abs(nominal - seconds) < 0.002 else seconds))


def _refuse_to_open(*_: object) -> NoReturn:
    raise InvalidRequest("the video refers to another file or URL")


def _shown_size(frame: av.VideoFrame, stream: VideoStream) -> Size:
    """The frame's display size before rotation, corrected for pixels that are not square."""
    return max(1, round(frame.width * (stream.sample_aspect_ratio or 1))), frame.height


def _pixels(frame: av.VideoFrame, size: Size, reformatter: VideoReformatter) -> np.ndarray:
    transparent = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    hdr = frame.color_trc in (ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084)  # what phones record by default
    pixels = reformatter.reformat(
        frame,
        *size,
        "rgba" if transparent else "rgb24",
        src_color_range=frame.color_range,
        dst_color_trc=ColorTrc.BT709 if hdr else None,
        dst_color_primaries=ColorPrimaries.BT709 if hdr else None,
        threads=1,
    ).to_ndarray()
    if not transparent:
        return pixels
    image = Image.fromarray(pixels)
    return np.asarray(on_white(image.convert("RGB"), image.getchannel("A")))


def _display_matrix(frame: av.VideoFrame) -> np.ndarray:
    """[[a, b], [c, d]]: the pixel at (x, y) is shown at (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return np.eye(2) if matrix is None else np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].astype(float)


def _upright(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    (a, b), (c, d) = matrix
    across, down = a, d
    if abs(b) > abs(a):
        pixels, across, down = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
