"""What the report shows of the clips: paths, short previews, and the frames that a memory drew on."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path

import attrs
from PIL import Image, ImageDraw
from torch import Tensor

from memops.storage import atomic

from ..datasets import video
from ..datasets.clip import Clip, Footage
from ..evaluation.scoring import Scorer
from ..provenance.fingerprints import fingerprint
from ..support.damaged_files import read_or_discard
from .results import View

_SHOWN, _SHOWN_A_TASK = 3, 1
"""How many clips of the memory test get videos and a map."""
_PREVIEW_FRAMES, _PREVIEW_HEIGHT = 480, 144
_TILE_HEIGHT, _TILES_A_LINE, _LABEL_HEIGHT, _MARGIN = 72, 10, 14, 3
_OBSERVED, _GENERATED = "#222222", "#b2182b"


def shown(clips: Sequence[Clip]) -> list[Clip]:
    """The first few clips, or the first of each task."""
    seen: Counter[str | None] = Counter()
    chosen = []
    for clip in clips:
        seen[clip.task] += 1
        if seen[clip.task] <= (_SHOWN if clip.task is None else _SHOWN_A_TASK):
            chosen.append(clip)
    return chosen


def _shrunk(clip: Clip, height: int) -> tuple[int, int]:
    """The clip's shape at that height, with an even width, as browsers need."""
    full_height, full_width = clip.footage.info.size
    return height, 2 * max(round(height * full_width / full_height / 2), 1)


@attrs.frozen
class Previews:
    """Small files in `out`, named by their content. Each method returns the path inside `out`."""

    out: Path
    scorer: Scorer

    def _count(self, clip: Clip) -> int:
        return self.scorer.config.frames(len(clip) - clip.mark)

    def _video(self, key: object, frames: Callable[[int], Iterable[Tensor]], clip: Clip) -> str:
        count = min(self._count(clip), _PREVIEW_FRAMES)
        name = f"previews/{fingerprint(key, count, str(clip.fps))}.mp4"
        if read_or_discard(self.out / name, video.probe) is None:
            size = _shrunk(clip, _PREVIEW_HEIGHT)
            video.write(self.out / name, (video.resize(frame, size) for frame in frames(count)), clip.fps, preview=True)
        return name

    def of_prediction(self, predicted: Footage, clip: Clip) -> str:
        return self._video(predicted.digest, lambda count: predicted.frames(0, count), clip)

    def of_truth(self, clip: Clip) -> str:
        key = (clip.digest, self.scorer.data_source)
        return self._video(key, lambda count: clip.pixels(None, clip.mark, clip.mark + count), clip)

    def of_sources(self, predicted: Footage, clip: Clip, frame: int, sources: Sequence[int]) -> str:
        """One picture: a generated `frame` and its truth, and then the `sources`. All count from the clip's start."""
        name = f"previews/{fingerprint(predicted.digest, clip.digest, frame, sources)}.jpg"
        if read_or_discard(self.out / name, _check_picture) is None:
            size = _shrunk(clip, _TILE_HEIGHT)
            history = chain(clip.pixels(None, 0, clip.mark), predicted.frames(0, frame - clip.mark + 1))
            wanted = {frame, *sources}
            pictures = {i: video.resize(picture, size) for i, picture in enumerate(history) if i in wanted}
            subject = [(pictures[frame], f"generated {frame}", _GENERATED)]
            if clip.has_truth:
                subject.append((next(clip.pixels(size, frame, frame + 1)), "its truth", _OBSERVED))
            drawn_on = [(pictures[i], str(i), _OBSERVED if i < clip.mark else _GENERATED) for i in sources]
            with atomic(self.out / name) as draft:
                _sheet(subject, drawn_on).save(draft, "JPEG", quality=80)
        return name

    def views(self, clips: Sequence[Clip]) -> dict[str, View]:
        views = {
            clip.name: View(
                fps=float(clip.fps), mark=clip.mark, since_seen=self.scorer.since_seen(clip), task=clip.task
            )
            for clip in clips
        }
        for clip in shown(clips):
            view = views[clip.name]
            view.path = clip.ground_path()[: clip.mark + self._count(clip)].round(decimals=3).tolist()
            view.preview, view.caption = self.of_truth(clip) if clip.has_truth else None, clip.caption
        return views


def _check_picture(path: Path) -> bool:
    if not path.read_bytes().endswith(b"\xff\xd9"):  # the marker that ends a JPEG
        raise ValueError("it is cut off")
    return True


Tile = tuple[Tensor, str, str]
"""A picture, its label and the label's colour."""


def _sheet(subject: Sequence[Tile], sources: Sequence[Tile]) -> Image.Image:
    """The subject on the left, and after a gap the sources, in lines."""
    height, width, _ = subject[0][0].shape
    step_x, step_y = width + _MARGIN, height + _LABEL_HEIGHT + _MARGIN
    left = len(subject) * step_x + width // 4
    places = [(number * step_x, 0) for number in range(len(subject))]
    places += [(left + n % _TILES_A_LINE * step_x, n // _TILES_A_LINE * step_y) for n in range(len(sources))]
    sheet = Image.new("RGB", (left + _TILES_A_LINE * step_x, places[-1][1] + step_y), "white")
    pen = ImageDraw.Draw(sheet)
    for (x, y), (picture, label, colour) in zip(places, [*subject, *sources]):
        sheet.paste(Image.fromarray(picture.numpy()), (x, y))
        pen.text((x, y + height + 1), label, fill=colour)
    return sheet
