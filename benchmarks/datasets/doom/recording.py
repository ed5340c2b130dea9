"""Recordings, each made once and kept in the user's cache."""

import functools
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import attrs
import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from memops import Cameras, MemopsError, seeds
from memops.files.storage import atomic
from memops.interfaces import Size

from ...provenance.fingerprints import fingerprint
from ...support.progress import track
from ...support.user_cache import user_cache
from .. import unreal, video
from ..clip import Clip
from . import engine, route
from .level import CELL, STEP_HEIGHT, Level

_VERSION = 3
"""Part of every recording's name: raise it when the walks or the pictures change."""
_FPS = Fraction(10)
_LENS = (0.5, 2 / 3, 0.5, 0.5)
"""90° across a 4:3 screen. A recording of another shape is that screen stretched."""
_GROUP, _ATTEMPTS = 32, 200
_CAPTION = "A level of a 1990s first-person game."


def cache_folder() -> Path:
    return user_cache() / "doom"


@attrs.frozen(kw_only=True)
class Walk:
    """Everything that a recording depends on. `number` counts the walks in one level."""

    seed: int
    level: str
    number: int
    frames: int
    reach: float
    size: Size

    @property
    def digest(self) -> str:
        return fingerprint(_VERSION, engine.library().__version__, attrs.asdict(self))

    @property
    def screen(self) -> Size:
        """The engine's smallest screen that covers `size`, or else its largest."""
        covering = (s for s in engine.SCREENS if s[0] >= self.size[0] and s[1] >= self.size[1])
        return next(covering, engine.SCREENS[-1])

    @property
    def stored_size(self) -> Size:
        """Small frames are kept as they will be read. Large ones compress far better as the engine drew them."""
        return self.size if self.screen == engine.SCREENS[0] else self.screen


@attrs.frozen
class Recording:
    """A walk's footage: a NumPy archive with its frames in groups, so that any can be read without the rest."""

    path: Path
    digest: str
    info: video.VideoInfo
    depth_error: float = engine.DEPTH_ERROR

    def array(self, name: str) -> np.ndarray:
        try:
            with self.path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                return archive[name]
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError):
            raise MemopsError(f"{self.path}: is damaged. Delete it, and it will be recorded again.") from None

    def frames(self, start: int, stop: int) -> Iterator[Tensor]:
        for first in range(start - start % _GROUP, min(stop, self.info.frames), _GROUP):
            for pixels in self.array(f"pixels-{first}")[max(start - first, 0) : stop - first]:
                yield video.resize(torch.from_numpy(pixels), self.info.size)

    def depth(self) -> Iterator[Tensor]:
        for first in range(0, self.info.frames, _GROUP):
            yield from torch.from_numpy(engine.metres(_sampled(self.array(f"depth-{first}"), self.info.size)))


def _sampled(images: np.ndarray, size: Size) -> np.ndarray:
    """[T, H, W] at another size, with no value blended."""
    rows, columns = (((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(images.shape[1:], size))
    return images[:, rows][:, :, columns]


def _write_views(path: Path, views: Iterator[engine.View], actions: np.ndarray, size: Size) -> np.ndarray:
    """Returns the poses [F, 4]."""
    poses: list[np.ndarray] = []
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def add(name: str, array: np.ndarray) -> None:
            with archive.open(f"{name}.npy", "w") as file:
                np.save(file, array)

        for group in video.groups(views, _GROUP):
            frames = [video.resize(torch.from_numpy(view.pixels), size) for view in group]
            add(f"pixels-{len(poses)}", torch.stack(frames).numpy())
            add(f"depth-{len(poses)}", _sampled(np.stack([view.depth_codes for view in group]), size))
            poses += [view.pose for view in group]
        add("poses", np.stack(poses))
        add("actions", actions)
    return np.stack(poses)


def _is_out_of_sight(running: engine.Engine, level: Level, name: str, trip: route.Trip) -> bool:
    """Whether the engine hides the goal from home. A floor plan knows nothing of windows and low walls."""
    home, goal = level.origin + CELL * level.cells[[trip.home, trip.goal]]
    x, y = goal - home
    (view,) = running.views(name, home[None], np.degrees([np.arctan2(y, x)]))
    rows, columns = (slice(round(0.45 * side), round(0.55 * side)) for side in view.depth_codes.shape)
    ahead = engine.metres(view.depth_codes[rows, columns])
    return bool(((ahead > 0) & (ahead < engine.METRES_A_UNIT * np.hypot(x, y))).all())


def _record(running: engine.Engine, level: Level, walk: Walk, path: Path) -> None:
    rng = np.random.default_rng(seeds.derive("doom", walk.seed, walk.level, walk.number))
    with atomic(path) as draft:
        for _ in range(_ATTEMPTS):
            trip = route.choose_trip(rng, level, walk.reach / engine.METRES_A_UNIT)
            if not _is_out_of_sight(running, level, walk.level, trip):
                continue
            actions, places, headings = route.plan(rng, level, trip, walk.frames)
            poses = _write_views(draft, running.views(walk.level, places, headings), actions, walk.stored_size)
            # One walk in about fifty brushes a ledge and is lifted onto it. Another takes its place.
            if (np.abs(np.diff(poses[:, 2])) <= 2 * STEP_HEIGHT).all():
                return
        raise MemopsError(f"found no good walk of {walk.frames} frames in {walk.level}. Try another world.seed.")


def _record_missing(paths: dict[Walk, Path], folder: Path) -> None:
    missing = sorted((walk for walk, path in paths.items() if not path.exists()), key=lambda walk: walk.level)
    if not missing:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MemopsError(f"cannot keep recordings in {folder} ({error.strerror}). Set MEMOPS_CACHE.") from None
    read_level = functools.lru_cache(maxsize=1)(Level.read)
    with engine.running(missing[0].screen) as running:
        for walk in track(missing, f"recording Freedoom in {folder}"):
            with FileLock(folder / "lock"):  # runs that start together share the work
                if not paths[walk].exists():
                    _record(running, read_level(engine.game_file(), walk.level), walk, paths[walk])


def _cameras(poses: np.ndarray) -> Cameras:
    """From the engine's poses [F, 4]. Its y and its angles run the other way from Unreal's."""
    centimetres = 100 * engine.METRES_A_UNIT * poses[:, :3] * [1, -1, engine.TALLNESS]
    return Cameras.from_c2w(unreal.to_c2w(centimetres, np.outer(poses[:, 3], [0, 0, -1])), _LENS)


def recorded(walks: Sequence[Walk], mark: int) -> list[Clip]:
    """The clips of `walks`, which have one size. Those that are not in the cache are recorded first."""
    folder = cache_folder()
    paths = {walk: folder / f"{walk.level}-{walk.digest}.npz" for walk in walks}
    _record_missing(paths, folder)
    clips = []
    for walk, path in paths.items():
        footage = Recording(path, walk.digest, video.VideoInfo(walk.frames, walk.size, _FPS))
        cameras, actions = _cameras(footage.array("poses")), torch.from_numpy(footage.array("actions"))
        clips.append(Clip(f"freedoom2-{walk.level}-{walk.number:04d}", footage, cameras, actions, mark, _CAPTION))
    return clips
