"""Imports a whole folder of clips, and goes on past those that it cannot."""

import glob
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs

from memops import MemopsError
from memops.errors import one_line

from ..datasets import layout
from ..datasets.formats import images, order
from .one_clip import Imported, import_clip
from .request import ImportRequest
from .sources import videos_in

PLACEHOLDER = "{clip}"
_PATHS = ("poses", "intrinsics", "actions", "depth")
Locator = Callable[[str, Path], Path]
"""Gives a file from a clip's name and footage."""


@attrs.frozen
class Outcome:
    """What became of one clip. One that has neither `imported` nor a `fault` was already there."""

    name: str
    imported: list[Imported] = attrs.field(factory=list)
    fault: str | None = None


def _matching(pattern: Path) -> list[tuple[str, Path]]:
    """The paths that fit a pattern, each with the name that stands for the placeholder."""
    first, *rest = map(re.escape, str(pattern).split(PLACEHOLDER))
    regex = re.compile(first + r"([^/\\]+)" + r"(?:\1)".join(rest))
    wildcard = "*".join(map(glob.escape, str(pattern).split(PLACEHOLDER)))
    matches = (regex.fullmatch(path) for path in glob.glob(wildcard))  # noqa: PTH207 (it may be absolute)
    return [(match[1], Path(match[0])) for match in matches if match and match[1] != "__MACOSX"]


def _sub_folders(request: ImportRequest) -> list[Path]:
    source = request.source
    ours = {path.resolve() for path in (request.out, request.poses, request.depth) if path}
    folders = [path for path in layout.visible(source) if path.is_dir() and path.resolve() not in ours]
    if any(images.find(folder) or videos_in(folder) for folder in folders):
        return folders
    inner = [path for folder in folders for path in layout.visible(folder) if images.find(path)]
    hint = f" For frames further down, give a pattern: '{source / PLACEHOLDER / inner[0].name}'." if inner else ""
    raise MemopsError(f"{source}: has no images, no videos, and no folders of either.{hint}")


def _is_named_in(poses: Path, name: str) -> bool:
    return PLACEHOLDER in str(poses) or any(path.stem == name for path in layout.visible(poses))


def find_sources(request: ImportRequest) -> list[tuple[str, Path]] | None:
    """The name and the footage of each clip, or None if the source is one clip."""
    source = request.source
    if PLACEHOLDER in str(source):
        found = _matching(source)
        if not found:
            raise MemopsError(f"{source}: nothing fits this pattern")
    elif not source.is_dir() or images.find(source):
        return None
    elif videos := videos_in(source):
        if len(videos) == 1 and not _is_named_in(request.poses, videos[0].stem):
            return None
        found = [(path.stem, path) for path in videos]
    else:
        found = [(path.name, path) for path in _sub_folders(request)]
    return order.in_order(found, lambda clip: clip[0])


def _locator(given: Path, sources: list[tuple[str, Path]], others: set[Path]) -> Locator | None:
    """How a flag's path is found for a clip: by the placeholder, in the clip's folder, or by its name in a folder.

    One way holds for all clips, so that a clip which lacks its file never gets another's. It is None if the path
    is the same for all. `others` are no candidates.
    """

    def inside(name: str, source: Path) -> Path:
        return source / given

    def by_name(name: str, source: Path) -> Path:
        if len(named := entries.get(name, [])) != 1:
            raise MemopsError(f"{given}: has {len(named)} files named for '{name}'. Give a path with {PLACEHOLDER}.")
        return named[0]

    if PLACEHOLDER in str(given):
        return lambda name, _: Path(str(given).replace(PLACEHOLDER, name))
    if not given.exists() and any(inside(*clip).exists() for clip in sources):
        return inside
    entries: dict[str, list[Path]] = {}
    for path in layout.visible(given):
        if path.resolve() not in others:
            entries.setdefault(path.name if path.is_dir() else path.stem, []).append(path)
    if any(name in entries for name, _ in sources):
        return by_name
    if not given.exists():
        raise MemopsError(f"{given}: no such file or folder, neither here nor in any clip's folder")
    return None


def import_all(request: ImportRequest, sources: list[tuple[str, Path]]) -> Iterator[Outcome]:
    """Clips that are already there are passed over, so the same request goes on where it stopped."""
    if request.name is not None and PLACEHOLDER not in request.name:
        raise MemopsError(f"--name must hold {PLACEHOLDER}, since {request.source} is a folder of clips")
    footage = {source.resolve() for _, source in sources}
    given = {field: getattr(request, field) for field in _PATHS}
    locators = {field: _locator(path, sources, footage) for field, path in given.items() if path is not None}
    if locators["poses"] is None and PLACEHOLDER not in str(request.source):  # it may be one scene's images and masks
        example = sources[0][1]
        raise MemopsError(
            f"{request.source}: has no images of its own, and {request.poses} has no file named for each of its "
            f"{len(sources)} clips. Import one, such as {example}. Or give all of them these poses, with "
            f"'{example.with_name(PLACEHOLDER + (example.suffix if example.is_file() else ''))}' as the source."
        )

    def outcome(name: str, source: Path) -> Outcome:
        own = attrs.evolve(request, source=source, name=(request.name or PLACEHOLDER).replace(PLACEHOLDER, name))
        if all(folder.exists() for folder in own.folders().values()):
            return Outcome(name)
        paths = {field: locate(name, source) for field, locate in locators.items() if locate}
        return Outcome(name, import_clip(attrs.evolve(own, **paths)))  # type: ignore[arg-type]

    seen: dict[str, Path] = {}
    for name, source in sources:
        try:
            if seen.setdefault(name, source) != source:
                raise MemopsError(f"{source}: would have the same name as {seen[name]}")
            found = outcome(name, source)
        except (MemopsError, OSError) as error:
            found = Outcome(name, fault=one_line(error))
        yield found
