import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from benchmarks.datasets import unreal, video
from benchmarks.datasets.records import write_records
from benchmarks.mind import cli
from benchmarks.planning.resolver import resolve
from benchmarks.provenance.fingerprints import file_digest
from benchmarks.speed.workloads import walk
from memops import Cameras, Frames, WorldModel
from memops.config import Choice
from memops.registry import registry

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests/data"
ENV = os.environ | {"OMP_NUM_THREADS": "1"}


def sets(**changes):
    """sets(world__context=3) is --set world.context=3."""
    return [word for key, value in changes.items() for word in ("--set", f"{key.replace('__', '.')}={value}")]


SHORT = sets(world__train_clips=3, world__test_clips=2, world__context=10, world__future=4)
BRIEF = ["--steps", "2", "--metrics", "mse,psnr,ssim", *SHORT, *sets(monitor__clips=0, train__batch=2)]
"""A short run that sets nothing of the backbone, for a checkpoint's or a plugin's."""
QUICK = [*BRIEF, *sets(backbone__layers=1)]
TINY = {"world.train_clips": 3, "world.test_clips": 2, "world.context": 10, "world.future": 4}
TINY |= {"monitor.clips": 0, "train.batch": 2, "backbone.layers": 1}
"""The settings of `QUICK`, for Python."""


def mind(*words):
    registry.cache_clear()
    return cli.main([str(word) for word in words])


def results(out):
    return json.loads((out / "results.json").read_text())


def rows(out):
    return {row["name"]: row for row in results(out)["rows"]}


def weights(out, name="gim"):
    folder = out / "rows" / name / "seed-0/checkpoint"
    return load_file(folder / "backbone.safetensors") | load_file(folder / "memory.safetensors")


def errors(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]


def shared(name):
    """Real data that is not distributed with the project."""
    if not (path := Path(os.environ.get("MEMOPS_SHARED", ROOT.parent / "shared")) / name).exists():
        pytest.skip(f"needs {name} in the folder that MEMOPS_SHARED names")
    return path


def small_model(memory="gim", config=None, **backbone):
    settings = resolve("cpu", {"backbone": backbone})
    return WorldModel.initial(settings.with_memory(Choice(memory, config or {}))).eval()


def random_frames(count, shape=(3, 16, 24), seed=0):
    return Frames(torch.randn(1, count, *shape, generator=torch.Generator().manual_seed(seed)), walk(count, seed))


def turning(degrees):
    """Level cameras on one spot."""
    rpy = np.outer(degrees, [0, 0, 1.0])
    return Cameras.from_c2w(unreal.to_c2w(0 * rpy, rpy))


def numbered(count, size=(32, 48)):
    """Flat frames whose brightness gives their number."""
    return (torch.full((*size, 3), 8 * i % 256, dtype=torch.uint8) for i in range(count))


def write_clip(folder, frames, mark):
    frames = list(frames)
    video.write(folder / "video.mp4", frames, 24)
    write_records(folder / "action.json", walk(len(frames)), torch.zeros(len(frames), 4).long(), mark, None)
    return folder


def outcome(out):
    """Everything of a run that must not depend on how it was run."""
    patterns = {"weights": "rows/*/*/checkpoint/*", "videos": "rows/**/*_data/**/*.mp4"}
    files = {kind: {p.relative_to(out): file_digest(p) for p in out.glob(glob)} for kind, glob in patterns.items()}
    assert files["videos"]
    return files | {"scores": {name: row["clips"] for name, row in rows(out).items()}}
