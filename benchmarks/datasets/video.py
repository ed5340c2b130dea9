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
from PIL import Image
from torch import Tensor

from memops import MemopsError
from memops.interfaces import Size
from memops.storage import atomic

MAX_BYTES = 64 * 2**30
MAX_FRAMES = 100_000
MAX_SIDE = 8192
T = TypeVar("T")
# FFmpeg chooses a demuxer by content, and some of them (playlists) open other files and URLs.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,ogg,flv,gif", "protocol_whitelist": "file"}


@attrs.frozen
class VideoInfo:
    frames: int
    size: Size
    fps: Fraction


def check_size(path: Path, height: int, width: int) -> None:
    if max(height, width) > MAX_SIDE:
        raise MemopsError(f"{path}: {width}×{height} is over the limit of {MAX_SIDE} pixels a side")


@contextmanager
def _open(path: Path) -> Iterator[tuple[Any, Any]]:
    if not path.is_file():
        raise MemopsError(f"{path}: no such file")
    if not 0 < (size := path.stat().st_size) <= MAX_BYTES:
        raise MemopsError(f"{path}: " + (f"is over the limit of {MAX_BYTES >> 30} GB" if size else "is empty"))
    try:
        with av.open(str(path.absolute()), container_options=_OPTIONS, metadata_errors="replace") as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise MemopsError(f"{path}: has no video stream that can be decoded")
            stream = container.streams.video[0]
            check_size(path, stream.height, stream.width)
            if stream.frames > MAX_FRAMES:
                raise MemopsError(f"{path}: {stream.frames} frames is over the limit of {MAX_FRAMES}")
            yield container, stream
    except (av.FFmpegError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise MemopsError(f"{path}: is cut off, damaged or not a video ({cause}). Copy it again.") from None


def _upright(frame: Any) -> Tensor:
    return torch.from_numpy(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)).copy())


def probe(path: Path) -> VideoInfo:
    """Counts packets, since headers omit the count or outlive a cut."""
    with _open(path) as (container, stream):
        count, first = 0, None
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise MemopsError(f"{path}: is cut off at frame {count}. Copy it again.")
            count += packet.size > 0 and not packet.is_discard
            if count > MAX_FRAMES:
                raise MemopsError(f"{path}: is over the limit of {MAX_FRAMES} frames")
            if first is None:
                first = next(iter(packet.decode()), None)
        if first is None:
            raise MemopsError(f"{path}: has no frames")
        height, width, _ = _upright(first).shape
        return VideoInfo(count, (height, width), Fraction(stream.average_rate or 24).limit_denominator(1001))


def read(path: Path, start: int = 0, stop: int | None = None) -> Iterator[Tensor]:
    """Frames `start` to `stop`, all of which must be there."""
    count = 0
    with _open(path) as (container, stream):
        if stream.height * stream.width > 2**18:
            stream.thread_type = "AUTO"
        for count, frame in enumerate(islice(container.decode(stream), stop), 1):
            if count > start:
                yield _upright(frame)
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


def write(path: Path, frames: Iterable[Tensor], fps: Fraction, preview: bool = False) -> None:
    """H.264. Small frames keep every colour sample, which scores would feel; a `preview` plays in browsers."""
    frames = iter(frames)
    first = next(frames)
    height, width, _ = first.shape
    small = height * width <= 2**16 and not preview
    with atomic(path) as draft, av.open(str(draft.absolute()), "w", format="mp4") as container:
        quality = {"crf": "0" if small else "24" if preview else "12", "preset": "veryfast"}
        stream = container.add_stream("libx264", rate=fps, options=quality)
        stream.height, stream.width = height, width
        stream.pix_fmt = "yuv444p" if small or height % 2 or width % 2 else "yuv420p"
        stream.thread_count = 1 if small else 4  # x264's output depends on it, so not on the machine's cores
        for frame in chain([first], frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.contiguous().numpy(), format="rgb24")))
        container.mux(stream.encode())


@contextmanager
def spilled(frames: Iterable[Tensor]) -> Iterator[Callable[[int], Tensor]]:
    """Yields a function that returns any of the frames by its number. They are held in a temporary file."""
    with tempfile.TemporaryFile() as file:
        for last in frames:
            file.write(last.numpy().tobytes())

        def frame(number: int) -> Tensor:
            file.seek(number * last.numel())
            return torch.frombuffer(bytearray(file.read(last.numel())), dtype=torch.uint8).view(last.shape)

        yield frame


def groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    items = iter(items)
    while group := list(islice(items, size)):
        yield group
