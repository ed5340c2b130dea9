"""Estimators that cannot share our dependencies, each run in an environment of its own."""

import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import chain
from pathlib import Path

import attrs
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from memops import Cameras, Estimate, Estimator, MemopsError
from memops.config import local
from memops.errors import one_line

from ...datasets import video
from .. import programs

_DEPTH_ANYTHING_3 = """
import sys
from pathlib import Path
import numpy, torch
from depth_anything_3.api import DepthAnything3

model = DepthAnything3.from_pretrained(sys.argv[1]).to("cuda" if torch.cuda.is_available() else "cpu")
found = model.inference(sorted(map(str, Path(sys.argv[2]).glob("*.png"))), ref_view_strategy="first")
numpy.savez(sys.argv[3], depth=found.depth, extrinsics=found.extrinsics, intrinsics=found.intrinsics)
"""


def _run(tool: str, command: Sequence[object]) -> None:
    torch.cuda.empty_cache()  # what torch keeps in reserve, no other process can use
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env=programs.environment(), capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        last = (done.stderr.strip() or "no message").splitlines()[-1]
        raise MemopsError(f"{tool} failed ({last[:200]}). Check that it runs in its own environment.")


def _arrays(path: Path, *names: str) -> list[np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as file:
            return [file[name] for name in names]
    except Exception as error:  # zipfile's, numpy's and the system's
        raise MemopsError(f"{path.name}: not the estimator's output ({one_line(error)})") from error


def read_vipe(folder: Path, stem: str, size: tuple[int, int]) -> Estimate:
    """ViPE's poses are camera-to-world, and its intrinsics (fx, fy, cx, cy) are in the video's pixels."""
    c2w, index = _arrays(folder / "pose" / f"{stem}.npz", "data", "inds")
    lenses, lens_index = _arrays(folder / "intrinsics" / f"{stem}.npz", "data", "inds")
    if sorted(index) != list(range(len(index))) or len(lens_index) != len(index):
        raise MemopsError("ViPE left out some frames")
    lenses = lenses[lens_index.argsort(), :4] / np.tile(size[::-1], 2)
    return Estimate(Cameras.from_c2w(c2w[index.argsort()], lenses))


def read_depth_anything_3(path: Path) -> Estimate:
    """Its extrinsics are world-to-camera, of 3 or 4 rows, and its intrinsics are in the depth map's pixels."""
    depth, extrinsics, k = _arrays(path, "depth", "extrinsics", "intrinsics")
    w2c = np.tile(np.eye(4), (len(extrinsics), 1, 1))
    w2c[:, :3] = extrinsics[:, :3]
    lenses = k[:, [0, 1, 0, 1], [0, 1, 2, 2]] / np.tile(depth.shape[:0:-1], 2)
    return Estimate(Cameras.from_c2w(np.linalg.inv(w2c), lenses), torch.from_numpy(depth))


@attrs.frozen
class VipeConfig:
    command: str = local("vipe")
    """The `vipe` program, in its own environment."""
    pipeline: str = "default"
    """Passed on as its `--pipeline`."""


class Vipe(Estimator):
    """ViPE, which MIND's evaluator uses: poses only. It needs CUDA."""

    Config = VipeConfig
    gives_depth = False
    reference_poses = "images.txt"

    def __init__(self, config: VipeConfig) -> None:
        super().__init__(config)
        self.program = programs.find(config.command, "Install ViPE, and set estimator.command to its `vipe`.")

    def __call__(self, frames: Iterable[Tensor], intrinsics: Tensor) -> Estimate:
        frames = iter(frames)
        first = next(frames)
        with tempfile.TemporaryDirectory() as folder:
            video.write(clip := Path(folder, "clip.mp4"), chain([first], frames), Fraction(24))
            _run("ViPE", [self.program, "infer", clip, "--output", folder, "--pipeline", self.config.pipeline])
            return read_vipe(Path(folder), clip.stem, (first.shape[0], first.shape[1]))


@attrs.frozen
class DepthAnything3Config:
    python: str = local("")
    """The Python of the environment that it is installed in."""
    model: str = "depth-anything/DA3-LARGE-1.1"
    """Its folder or hub id."""


class DepthAnything3(Estimator):
    """Depth Anything 3, which GIM-World's reprojection score uses: poses and depth."""

    Config = DepthAnything3Config

    def __init__(self, config: DepthAnything3Config) -> None:
        super().__init__(config)
        self.program = programs.find(
            config.python, "Install Depth Anything 3, and set its `python` setting to that Python."
        )

    def __call__(self, frames: Iterable[Tensor], intrinsics: Tensor) -> Estimate:
        with tempfile.TemporaryDirectory() as folder:
            for number, frame in enumerate(frames):
                Image.fromarray(frame.numpy()).save(Path(folder, f"{number:06d}.png"), compress_level=1)
            result = Path(folder, "results.npz")
            _run("Depth Anything 3", [self.program, "-c", _DEPTH_ANYTHING_3, self.config.model, folder, result])
            return read_depth_anything_3(result)
