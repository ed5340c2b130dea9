"""Where MIND keeps its clips, and where its evaluator expects predictions."""

from collections.abc import Sequence
from pathlib import Path

from memops import MemopsError

PERSPECTIVES = ("1st", "3rd")
TESTS = ("mem_test", "action_space_test")
MIRROR = "mirror_test"
_SLOW_BYTES = 2**30


def visible(folder: Path) -> list[Path]:
    """A folder's entries, without those that operating systems leave there."""
    entries = folder.iterdir() if folder.is_dir() else ()
    return sorted(path for path in entries if not path.name.startswith(".") and path.name != "__MACOSX")


def is_clip(folder: Path) -> bool:
    return (folder / "video.mp4").exists() or (folder / "action.json").exists()


def is_slow_to_read(clips: Sequence[Path]) -> bool:
    """Whether these folders hold so much video that one pass over it needs a progress bar."""
    videos = [folder / "video.mp4" for folder in clips]
    return sum(path.stat().st_size for path in videos if path.is_file()) > _SLOW_BYTES


def sides(root: Path) -> dict[str, Path]:
    """The folder of each perspective under `root`, which may also be one of those folders."""
    if not root.is_dir():
        raise MemopsError(f"{root}: no such folder")
    if found := {side: root / f"{side}_data" for side in PERSPECTIVES if (root / f"{side}_data").is_dir()}:
        return found
    root = root.resolve()
    above = [folder for folder in (root, *root.parents) if folder.name in [f"{side}_data" for side in PERSPECTIVES]]
    if above and above[0] == root:
        return {root.name[:3]: root}
    inner = sorted(path.parent for path in root.glob("*/*_data") if path.parent.name != "__MACOSX")
    guess = above[0].parent if above else inner[0] if inner else None
    raise MemopsError(
        f"{root}: {'is one clip. E' if is_clip(root) else 'e'}xpected the folder that holds 1st_data or 3rd_data"
        + (f", perhaps {guess}" if guess else ", as in ROOT/1st_data/test/mem_test/CLIP/video.mp4")
    )


def side(root: Path, perspective: str) -> Path:
    found = sides(root)
    if perspective not in found:
        raise MemopsError(f"{root}: has no {perspective}_data. Use --perspective {next(iter(found))}.")
    return found[perspective]


def split_path(split: str) -> Path:
    return Path(split) if split in ("train", "validation") else Path("test", split)


def find_clips(root: Path, perspective: str, split: str) -> list[Path]:
    return [path for path in visible(side(root, perspective) / split_path(split)) if is_clip(path)]


def prediction(root: Path, perspective: str, test: str, clip: str) -> Path:
    """The clips of MIND's mirror test are named IMAGE/PATH, and an image's videos share a folder."""
    folder = root / f"{perspective}_data" / test
    if test != MIRROR:
        return folder / clip / "video.mp4"
    return folder / f"{clip}.mp4" if "/" in clip else folder / clip / "path-1.mp4"


def check_name(name: str) -> str:
    """A clip's name, if it names exactly one visible folder on every system."""
    if not name or name.startswith(".") or name == "__MACOSX" or set(name) & set("/\\:\0") or len(name.encode()) > 200:
        raise MemopsError(f"{name!r:.60} cannot name a clip. Use a short name with no '/', '\\', ':' or leading dot.")
    return name
