"""What the user asks of an import."""

import math
from pathlib import Path

import attrs

from memops import MemopsError
from memops.interfaces import Size

from ..datasets import layout, video
from ..datasets.formats.lens_choice import LensOptions
from ..datasets.formats.poses import PoseOptions
from .depth_maps import DepthUnit

BOTH = "both"
"""The split that tests on the clip, and trains on its context."""
SPLITS = (BOTH, "train", *layout.TESTS)


@attrs.frozen(kw_only=True)
class ImportRequest:
    """Each field is the flag of that name."""

    source: Path
    poses: Path
    pose_options: PoseOptions
    out: Path
    start_time: float | None = None
    in_order: bool = False
    intrinsics: Path | None = None
    intrinsics_size: Size | None = None
    fov: float | None = None
    actions: Path | None = None
    depth: Path | None = None
    depth_units: DepthUnit | None = None
    depth_registered: bool = False
    exif: str | None = None
    """`obey` or `ignore`. By default, as the tools of the pose format do."""
    background: video.Colour | None = None
    fps: int = 24
    mark_time: int | None = None
    split: str = BOTH
    perspective: str = "1st"
    name: str | None = None
    caption: str | None = None

    def __attrs_post_init__(self) -> None:
        _ = self.lens_options
        if self.in_order and self.start_time is not None:
            raise MemopsError("--in-order and --start-time both say how to pair poses with frames. Give one of them.")
        if self.start_time is not None and not math.isfinite(self.start_time):
            raise MemopsError(f"--start-time must be a number of seconds, not {self.start_time}")
        if (self.depth_units is not None or self.depth_registered) and self.depth is None:
            raise MemopsError("--depth-units and --depth-registered need --depth")

    @property
    def lens_options(self) -> LensOptions:
        return LensOptions(intrinsics=self.intrinsics, intrinsics_size=self.intrinsics_size, fov=self.fov)

    def folders(self) -> dict[str, Path]:
        """Where the clip goes, by split."""
        name = layout.check_name(self.source.resolve().stem if self.name is None else self.name)
        splits = ("mem_test", "train") if self.split == BOTH else (self.split,)
        return {split: self.out / f"{self.perspective}_data" / layout.split_path(split) / name for split in splits}
