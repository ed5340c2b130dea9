"""Turn a video or a folder of images, with poses, into a clip."""

import shutil
from argparse import ArgumentParser, Namespace
from fractions import Fraction
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import numpy as np
import torch

from memops import Cameras, MemopsError
from memops.interfaces import Size

from ..datasets import layout, video
from ..datasets.importers import agreement, images, poses
from ..datasets.importers.text import table
from ..datasets.records import KEYS, lens, load_clip, write_records
from ..experiment.progress import say
from . import flags

_METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001}


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=flags.path, help="a video, or a folder of images")
    add("--poses", type=flags.path, required=True, metavar="FILE")
    add("--format", choices=("matrices", "tum", "colmap", "transforms"), required=True)
    add("--axes", choices=("opencv", "opengl", "unreal"), help="the camera's axes; matrices need this")
    add("--units", help="m, cm, mm, or the metres in one unit; all but tum need this")
    add("--world-to-camera", action="store_true", help="the matrices are not camera-to-world")
    lens = parser.add_mutually_exclusive_group()
    lens.add_argument("--intrinsics", type=flags.path, metavar="FILE", help="a 3×3 matrix, or fx fy cx cy, in pixels")
    lens.add_argument("--fov", type=float, help="the horizontal field of view, in degrees")
    add("--actions", type=flags.path, metavar="FILE", help="a row of ws ad ud lr codes a frame")
    add("--mark-time", type=int, metavar="N", help="how many frames are context (default: two thirds)")
    add(
        "--split", choices=("both", "train", *layout.TESTS), default="both", help="both: test, and train on the context"
    )
    add("--perspective", choices=layout.PERSPECTIVES, default="1st")
    add("--name", help="the clip's name (default: the source's)")
    add("--caption")
    add("--fps", type=flags.positive, default=24, help="for a folder of images")
    add("--out", type=flags.path, required=True, metavar="DIR", help="the root to add the clip to")


def _poses(args: Namespace, size: Size) -> poses.Poses:
    kind = args.format
    if kind == "matrices" and args.axes is None:
        raise MemopsError("matrices do not say which way their axes point. Add --axes opencv, opengl or unreal.")
    if (kind != "matrices" and args.world_to_camera) or (kind in ("colmap", "transforms") and args.axes):
        raise MemopsError(f"the {kind} format fixes its own convention. Leave out --axes and --world-to-camera.")
    if kind != "tum" and args.units is None:
        raise MemopsError(f"the {kind} format does not fix a unit. Add --units m, cm, mm, or the metres in one unit.")
    if kind == "matrices":
        return poses.read_matrices(args.poses, args.axes, args.world_to_camera)
    if kind == "tum":
        return poses.read_tum(args.poses, args.axes or "opencv")
    return poses.read_colmap(args.poses) if kind == "colmap" else poses.read_transforms(args.poses, size)


def _metres(units: str | None) -> float:
    try:
        if 1e-9 < (scale := _METRES.get((units or "m").lower()) or float(units or 1)) < 1e9:
            return scale
    except ValueError:
        pass
    raise MemopsError(f"--units must be m, cm, mm or a positive number, not '{units}'")


def _intrinsics(args: Namespace, found: poses.Poses, size: Size) -> np.ndarray:
    if args.intrinsics:
        return poses.read_intrinsics(args.intrinsics, size)
    if args.fov is None and found.intrinsics is not None:
        return found.intrinsics
    if args.fov is None:
        say("warning: no intrinsics were given, so the view is taken to be 90° wide. Add --intrinsics or --fov.")
    elif not 1 <= args.fov <= 179:
        raise MemopsError(f"--fov must be between 1 and 179 degrees, not {args.fov:g}")
    return np.array(lens(args.fov or 90.0, size))


def _actions(path: Path | None, count: int) -> torch.Tensor:
    codes = table(path, 4, names=KEYS) if path else np.zeros((count, 4))
    if len(codes) != count:
        raise MemopsError(f"{path}: has {len(codes)} rows, and there are {count} poses")
    if (wrong := ~np.isin(codes, (0, 1, 2)).all(1)).any():
        raise MemopsError(f"{path}: frame {wrong.argmax()} has a code that is not 0, 1 or 2")
    return torch.from_numpy(codes).long()


def _named(files: list[Path], found: poses.Poses, source: Path) -> list[Path]:
    """Formats that name their images may pose only some of them."""
    if found.names is None:
        return files
    known = {key: path for path in files for key in (path.stem, path.name)}
    names = [PurePosixPath(name.replace("\\", "/")).name for name in found.names]
    if absent := [name for name in names if name not in known]:
        raise MemopsError(f"{source}: has no image '{absent[0]}', which the poses name")
    if len(set(names)) < len(names):
        raise MemopsError(f"{source}: the poses name an image twice. Import one camera's images at a time.")
    if len(names) < len(files):
        say(f"warning: {len(files) - len(names)} of {len(files)} images have no pose, and are left out")
    return [known[name] for name in names]


def main(args: Namespace) -> int:
    source: Path = args.source
    name = layout.check_name(args.name if args.name is not None else source.resolve().stem)
    files = images.find(source) if source.is_dir() else []
    info = None if files else video.probe(source)
    size = info.size if info else images.ImageFiles(files).info.size
    found = _poses(args, size)
    files = files and _named(files, found, source)
    if (count := info.frames if info else len(files)) != len(found.c2w):
        raise MemopsError(f"{source}: has {count} frames, and {args.poses} has {len(found.c2w)} poses")
    mark = count * 2 // 3 if args.mark_time is None else args.mark_time
    if not (least := 1 + (args.split == "both")) <= mark < count:
        raise MemopsError(f"--mark-time is {mark}, and must be from {least} to {count - 1}")
    if found.distorted:
        say("warning: the lens distortion is dropped. Undistort the images first if it is strong.")
    c2w = found.c2w.copy()
    c2w[:, :3, 3] *= _metres(args.units)
    cameras, actions = Cameras.from_c2w(c2w, _intrinsics(args, found, size)), _actions(args.actions, count)

    # With `both`, training gets only the frames that the test gives as context.
    splits = (
        {"mem_test": (count, mark), "train": (mark, mark // 2)} if args.split == "both" else {args.split: (count, mark)}
    )
    side = args.out / f"{args.perspective}_data"
    folders = {split: side / layout.split_path(split) / name for split in splits}
    if taken := [folder for folder in folders.values() if folder.exists()]:
        raise MemopsError(f"{taken[0]}: is already there. Use another --name, or remove it.")
    args.out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=args.out, prefix=".draft-") as drafts:
        film = source
        if not info or source.suffix.lower() != ".mp4":
            frames = video.read(source, 0, count) if info else images.ImageFiles(files).frames(0, count)
            film = Path(drafts, "video.mp4")
            video.write(film, frames, info.fps if info else Fraction(args.fps), lossless=True)
        for split, (stop, at) in splits.items():
            write_records(
                Path(drafts, split, "action.json"), cameras.take(slice(stop)), actions[:stop], at, args.caption
            )
            shutil.copyfile(film, Path(drafts, split, "video.mp4"))
        clip = load_clip(Path(drafts, next(iter(splits))), args.perspective)
        agreement.warn(clip, decode_all=True, where=args.poses)
        for split, folder in folders.items():
            folder.parent.mkdir(parents=True, exist_ok=True)
            Path(drafts, split).rename(folder)
            print(f"{folder}: {splits[split][0]} frames, with the mark at {splits[split][1]}")
    return 0
