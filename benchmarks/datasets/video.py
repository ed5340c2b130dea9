"""Videos as streams of upright uint8 frames [H, W, 3]."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import attrs
import av
import numpy as np
import torch
from packaging.version import Version
from PIL import Image
from torch import Tensor

from memops import MemopsError
from memops.files.storage import atomic, writing_to
from memops.interfaces import Size

from . import hdr

MAX_BYTES = 64 * 2**30
MAX_FRAMES = 100_000
MAX_SIDE = 8192
T = TypeVar("T")
Colour = tuple[int, int, int]
WHITE = (255, 255, 255)
_USUAL_RATE = 24
_SMALL_PIXELS = 2**16
_THREADED_PIXELS = 2**18
# FFmpeg's numbers for colour tags.
_BT601, _LIMITED_RANGE, _FULL_RANGE = 6, 1, 2
_OTHER_MATRICES = (1, 4, 7, 9)  # BT.709, FCC, SMPTE 240M and BT.2020
# FFmpeg chooses a demuxer by content, and some of them (playlists) open other files and URLs.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,ogg,flv,gif", "protocol_whitelist": "file"}
# Before version 19, PyAV refuses a video whose title is not UTF-8 unless told not to. Later ones have no switch.
_ANY_METADATA: dict[str, Any] = {"metadata_errors": "replace"} if Version(av.__version__).major < 19 else {}


@attrs.frozen
class VideoInfo:
    frames: int
    size: Size
    fps: Fraction
    pixel_aspect: Fraction = Fraction(1)
    """A pixel's width over its height."""
    hdr: str | None = None
    """The name of the transfer curve, if it is one of high dynamic range."""
    has_alpha: bool = False


def check_size(path: Path, height: int, width: int) -> None:
    if max(height, width) > MAX_SIDE:
        raise MemopsError(f"{path}: {width}×{height} is over the limit of {MAX_SIDE} pixels a side")


@contextmanager
def _open(path: Path) -> Iterator[tuple[Any, Any]]:
    if not path.is_file():
        raise MemopsError(f"{path}: no such file")
    size = path.stat().st_size
    if size == 0:
        raise MemopsError(f"{path}: is empty")
    if size > MAX_BYTES:
        raise MemopsError(f"{path}: is over the limit of {MAX_BYTES >> 30} GB")
    try:
        with av.open(str(path.absolute()), container_options=_OPTIONS, **_ANY_METADATA) as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise MemopsError(f"{path}: has no video stream that can be decoded")
            stream = container.streams.video[0]
            check_size(path, stream.codec_context.height, stream.codec_context.width)
            if stream.frames > MAX_FRAMES:
                raise MemopsError(f"{path}: {stream.frames} frames is over the limit of {MAX_FRAMES}")
            yield container, stream
    except (av.FFmpegError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise MemopsError(f"{path}: is cut off, damaged or not a video ({cause}). Copy it again.") from None


def laid_over(rgba: np.ndarray, background: Colour) -> np.ndarray:
    """[H, W, 3] from [H, W, 4]. The colour under a transparent pixel is arbitrary, and must not show."""
    image = Image.fromarray(np.ascontiguousarray(rgba))
    return np.array(Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB"))


def _quarter_turns(frame: Any, stream: Any) -> int:
    """Before version 14, PyAV gives the rotation with the stream."""
    degrees = frame.rotation if hasattr(frame, "rotation") else stream.side_data.get("DISPLAYMATRIX", 0)
    return round(degrees / 90)


def _has_alpha(frame: Any) -> bool:
    return any(component.is_alpha for component in frame.format.components)


def _by_its_tags(frame: Any, layout: str) -> np.ndarray:
    """Converted by the frame's colour matrix, or by BT.601 where it names none."""
    if frame.colorspace not in _OTHER_MATRICES:
        return frame.to_ndarray(format=layout)
    # PyAV 13 heeds the tag only if the output is said to have another matrix, and must then be told the range.
    stated_range = {"src_color_range": "JPEG"} if frame.color_range == _FULL_RANGE else {}
    return frame.to_ndarray(format=layout, dst_colorspace="ITU601", **stated_range)


def _upright(frame: Any, stream: Any, background: Colour = WHITE) -> Tensor:
    if curve := hdr.CURVES.get(stream.codec_context.color_trc):
        pixels = hdr.tone_mapped(_by_its_tags(frame, "rgb48le"), curve, stream.codec_context.color_primaries)
    elif _has_alpha(frame):
        pixels = laid_over(_by_its_tags(frame, "rgba"), background)
    else:
        pixels = _by_its_tags(frame, "rgb24")
    return torch.from_numpy(np.rot90(pixels, _quarter_turns(frame, stream)).copy())


def probe(path: Path) -> VideoInfo:
    """Counts packets, since headers omit the count or outlive a cut."""
    with _open(path) as (container, stream):
        count, first = 0, None
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise MemopsError(f"{path}: is cut off at frame {count}. Copy it again.")
            if packet.size > 0 and not packet.is_discard:
                count += 1
            if count > MAX_FRAMES:
                raise MemopsError(f"{path}: is over the limit of {MAX_FRAMES} frames")
            if first is None:
                first = next(iter(packet.decode()), None)
        if first is None:
            raise MemopsError(f"{path}: has no frames")
        height, width, _ = _upright(first, stream).shape
        aspect = Fraction(stream.sample_aspect_ratio or 1)
        return VideoInfo(
            frames=count,
            size=(height, width),
            fps=Fraction(stream.average_rate or _USUAL_RATE).limit_denominator(1001),
            pixel_aspect=1 / aspect if _quarter_turns(first, stream) % 2 else aspect,
            hdr=hdr.CURVES.get(stream.codec_context.color_trc),
            has_alpha=_has_alpha(first),
        )


def times(path: Path) -> np.ndarray:
    """[F]: the seconds from the first frame to each. Phones vary their rate."""
    with _open(path) as (container, stream):
        stamps = [packet.pts for packet in container.demux(stream) if packet.size > 0 and not packet.is_discard]
        if None in stamps:
            return np.arange(len(stamps)) / float(stream.average_rate or _USUAL_RATE)
        return (np.sort(stamps) - min(stamps)) * float(stream.time_base)


def read(path: Path, start: int = 0, stop: int | None = None, background: Colour = WHITE) -> Iterator[Tensor]:
    """Frames `start` to `stop`, all of which must be there, and of one size."""
    count, first_size = 0, None
    with _open(path) as (container, stream):
        decoder = stream.codec_context
        if decoder.height * decoder.width > _THREADED_PIXELS:
            decoder.thread_type = "AUTO"
        for count, frame in enumerate(islice(container.decode(stream), stop), 1):
            size = f"{frame.width}×{frame.height}"
            first_size = first_size or size
            if size != first_size:
                raise MemopsError(
                    f"{path}: frame {count - 1} is {size}, and those before it are {first_size}. Cut the video there."
                )
            if count > start:
                yield _upright(frame, stream, background)
    if stop is not None and count < stop:
        raise MemopsError(f"{path}: only {count} of {stop} frames can be decoded. Copy it again.")


def resize(frame: Tensor, size: Size) -> Tensor:
    """Pillow's bicubic, without keeping the aspect ratio, as the GIM-World release does."""
    if tuple(frame.shape[:2]) == tuple(size):
        return frame
    image = Image.fromarray(frame.numpy()).resize((size[1], size[0]), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(image))


def in_shape_of(size: Size, truth: Size) -> Size:
    """The smallest size, no smaller than `size`, with the aspect ratio of `truth`; at most `truth` itself."""
    common = math.gcd(*truth)
    unit = (truth[0] // common, truth[1] // common)
    times = max(-(-size[0] // unit[0]), -(-size[1] // unit[1]))
    return unit[0] * times, unit[1] * times


def _add_stream(container: Any, size: Size, fps: Fraction, preview: bool, lossless: bool) -> Any:
    height, width = size
    small = height * width <= _SMALL_PIXELS and not preview
    if lossless:
        codec, layout, loss = "libx264rgb", "rgb24", 0
    elif small:
        codec, layout, loss = "libx264", "yuv444p", 0
    else:
        codec, loss = "libx264", 24 if preview else 12
        layout = "yuv444p" if height % 2 or width % 2 else "yuv420p"
    stream = container.add_stream(codec, rate=fps, options={"crf": str(loss), "preset": "veryfast"})
    encoder = stream.codec_context
    encoder.height, encoder.width, encoder.pix_fmt = height, width, layout
    encoder.thread_count = 1 if small else 4  # x264's output depends on it, so not on the machine's cores
    if not lossless:
        # PyAV converts with this matrix. Without the tag, players take large frames for BT.709, and shift the colours.
        encoder.colorspace = _BT601
        encoder.color_range = _LIMITED_RANGE
    return stream


def write(path: Path, frames: Iterable[Tensor], fps: Fraction, preview: bool = False, lossless: bool = False) -> None:
    """H.264. Small frames keep every colour sample, which scores would feel.

    A `preview` plays in browsers. A `lossless` video is stored as RGB, and decodes to exactly these frames.
    """
    frames = iter(frames)
    first = next(frames)
    height, width, _ = first.shape
    with atomic(path) as draft, av.open(str(draft.absolute()), "w", format="mp4") as container:
        stream = _add_stream(container, (height, width), fps, preview=preview, lossless=lossless)
        for frame in chain([first], frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.contiguous().numpy(), format="rgb24")))
        container.mux(stream.encode())


@contextmanager
def spilled(frames: Iterable[Tensor]) -> Iterator[Callable[[int], Tensor]]:
    """Yields a function that returns any of the frames by its number. They are held in a temporary file."""
    with tempfile.TemporaryFile() as file:
        for last in frames:
            with writing_to(Path(tempfile.gettempdir())):
                file.write(last.numpy().tobytes())

        def frame(number: int) -> Tensor:
            file.seek(number * last.numel())
            return torch.frombuffer(bytearray(file.read(last.numel())), dtype=torch.uint8).view(last.shape)

        yield frame


def groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    items = iter(items)
    while group := list(islice(items, size)):
        yield group
