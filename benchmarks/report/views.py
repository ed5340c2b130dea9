"""What the report shows of the clips: paths, short previews, and the frames that a memory drew on."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from pathlib import Path

import attrs
import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from memops.files.storage import atomic, read_json, write_json

from ..datasets import video, visibility
from ..datasets.clip import Clip, Footage
from ..evaluation.scoring import Scorer
from ..provenance.fingerprints import fingerprint
from ..support.damaged_files import read_or_discard
from .results import View

_SHOWN, _SHOWN_A_TASK = 3, 1
"""How many clips of the memory test get videos and a map."""
_PREVIEW_FRAMES, _PREVIEW_HEIGHT = 480, 144
_TILE_WIDTH, _TILES_A_LINE, _LABEL_HEIGHT, _MARGIN = 86, 4, 14, 3
"""A sheet is as wide as a phone, so that its labels never shrink."""
_LAYOUT = 2
"""Part of a sheet's name: raise it when sheets are drawn differently."""
_WALL_FRAMES, _WALL_CELLS = 96, 150
"""How many frames the map's walls are taken from, and how many points of them fit along its side."""
_UNSCORED_BRIGHTNESS = 0.15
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


def _tile_size(clip: Clip) -> tuple[int, int]:
    height, width = clip.footage.info.size
    return max(round(_TILE_WIDTH * height / width), 1), _TILE_WIDTH


def _as_filmed(clip: Clip) -> Clip:
    return attrs.evolve(clip, cameras=visibility.true_cameras(clip))


def _significant(points: Tensor) -> list[list[float]]:
    """Round to five digits, whatever the poses' unit."""
    return [[float(f"{number:.5g}") for number in point] for point in points.tolist()]


def _walls(clip: Clip, stop: int) -> list[list[float]]:
    """Find what the first frames see at eye level, as points [N, 2] of the clip's `ground_path`."""
    depth = visibility.depth_maps(clip, stop)
    assert depth is not None
    frames = torch.linspace(0, len(depth) - 1, _WALL_FRAMES, device="cpu").long().unique()
    cameras, depth, plane = clip.cameras.take(frames), depth[frames], clip.ground_plane()
    rays = visibility.surface_points(cameras, torch.ones_like(depth)) - cameras.positions[0, :, None, None]
    slopes, level = (rays @ torch.linalg.cross(*plane.T)).abs().min(1, keepdim=True)  # in each column of pixels
    is_wall = (slopes < 1 / depth.shape[1]) & (depth.gather(1, level) > 0)
    ground = (visibility.surface_points(cameras, depth) - clip.cameras.positions[0, 0]) @ plane
    points = ground.gather(1, level[..., None].expand(-1, -1, -1, 2))[is_wall]
    if not len(points):
        return []
    cell = (points.amax(0) - points.amin(0)).max() / _WALL_CELLS
    return _significant((points / cell).round().unique(dim=0) * cell if cell else points[:1])


def _task_tiles(clip: Clip, count: int) -> list["Tile"]:
    """Show a frame to draw that has many of the task's pixels, after its nearest view in each half of the context."""
    assert clip.focus is not None
    shares = np.array([float(mask.float().mean()) for mask in islice(clip.focus(), count)])
    place = int((shares * np.minimum(np.linspace(0.1, 2, len(shares)), 1)).argmax())  # early frames are no revisit
    target, size = clip.mark + place, _tile_size(clip)
    path = _as_filmed(clip).ground_path()
    distances = (path[: clip.mark, 2:] - path[target, 2:]).norm(dim=1)
    halves = torch.arange(clip.mark, device="cpu").chunk(2)
    seen = [int(half[distances[half].argmin()]) for half in halves]
    pictures = {frame: next(clip.pixels(size, frame, frame + 1)) for frame in (*seen, target)}

    mask = next(islice(clip.focus(), place, None))
    marked = video.resize(255 * mask.byte()[..., None].repeat(1, 1, 3), size) / 255
    scored = (pictures[target] * marked.clamp_min(_UNSCORED_BRIGHTNESS)).byte()
    tiles = [(pictures[frame], f"seen: {frame}", _OBSERVED) for frame in seen]
    return [*tiles, (pictures[target], f"to draw: {target}", _GENERATED), (scored, "pixels scored", _GENERATED)]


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
        name = f"previews/{fingerprint(_LAYOUT, predicted.digest, clip.digest, frame, sources)}.jpg"
        if read_or_discard(self.out / name, _check_picture) is None:
            size = _tile_size(clip)
            history = chain(clip.pixels(None, 0, clip.mark), predicted.frames(0, frame - clip.mark + 1))
            wanted = {frame, *sources}
            pictures = {i: video.resize(picture, size) for i, picture in enumerate(history) if i in wanted}
            subject = [(pictures[frame], f"generated {frame}", _GENERATED)]
            if clip.has_truth:
                subject.append((next(clip.pixels(size, frame, frame + 1)), "its truth", _OBSERVED))
            drawn_on = [(pictures[i], str(i), _OBSERVED if i < clip.mark else _GENERATED) for i in sources]
            with atomic(self.out / name) as draft:
                _sheet(subject, drawn_on).save(draft, "JPEG", quality=85)
        return name

    def of_task(self, clip: Clip) -> str:
        """One picture of what a clip's task asks."""
        count = self._count(clip)
        name = f"previews/{fingerprint(_LAYOUT, 'task', clip.task, clip.digest, self.scorer.data_source, count)}.jpg"
        if read_or_discard(self.out / name, _check_picture) is None:
            with atomic(self.out / name) as draft:
                _sheet(_task_tiles(clip, count), []).save(draft, "JPEG", quality=85)
        return name

    def of_walls(self, clip: Clip) -> str:
        """The walls for the map of a clip with depth, as JSON."""
        stop = clip.mark + self._count(clip)
        name = f"previews/{fingerprint('walls', clip.digest, self.scorer.data_source, stop)}.json"
        if read_or_discard(self.out / name, read_json) is None:
            write_json(self.out / name, {"points": _walls(_as_filmed(clip), stop)}, indent=None)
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
            view.path = _significant(_as_filmed(clip).ground_path()[: clip.mark + self._count(clip)])
            view.caption, view.question = clip.caption, clip.question
            if clip.has_truth:
                view.preview = self.of_truth(clip)
                view.walls = None if clip.footage.depth() is None else self.of_walls(clip)
                view.picture = None if clip.focus is None else self.of_task(clip)
        return views


def _check_picture(path: Path) -> bool:
    if not path.read_bytes().endswith(b"\xff\xd9"):  # the marker that ends a JPEG
        raise ValueError("it is cut off")
    return True


Tile = tuple[Tensor, str, str]
"""A picture, its label and the label's colour."""


def _sheet(subject: Sequence[Tile], sources: Sequence[Tile]) -> Image.Image:
    """Lay out the subject in one line, and the sources in lines below it."""
    height, width, _ = subject[0][0].shape
    step_x, step_y = width + _MARGIN, height + _LABEL_HEIGHT + _MARGIN
    places = [(number * step_x, 0) for number in range(len(subject))]
    places += [(n % _TILES_A_LINE * step_x, (1 + n // _TILES_A_LINE) * step_y) for n in range(len(sources))]
    sheet = Image.new("RGB", (_TILES_A_LINE * step_x - _MARGIN, places[-1][1] + step_y), "white")
    pen = ImageDraw.Draw(sheet)
    for (x, y), (picture, label, colour) in zip(places, [*subject, *sources]):
        sheet.paste(Image.fromarray(picture.numpy()), (x, y))
        pen.text((x, y + height + 1), label, fill=colour)
    return sheet
