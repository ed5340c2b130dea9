"""Whole commands on more clips, longer clips and oversized input. They need Linux."""

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch

from benchmarks.datasets import video
from benchmarks.datasets.records import write_records
from benchmarks.speed.workloads import walk

Race = Callable[..., list[Any]]
_FOUR_GB = 4 * 2**20


def _clips(root: Path, count: int, frames: int, size: tuple[int, int] = (180, 320)) -> Path:
    """`count` clips to train on and as many to test, each half context. Returns the last."""
    for number in range(2 * count):
        folder = root / "1st_data" / ("train", "test/mem_test")[number % 2] / str(number)
        scene = video.resize(torch.randint(256, (9, 16, 3), dtype=torch.uint8), size)
        video.write(folder / "video.mp4", (scene.roll(i, 1) for i in range(frames)), Fraction(24))
        write_records(folder / "action.json", walk(frames, number), torch.zeros(frames, 4).long(), frames // 2, None)
    return folder


def _run(root: Path, kilobytes: int | str = "unlimited") -> tuple[int, float]:
    """The exit status, and the peak memory in GB."""
    words = [f"--data={root}", f"--out={root / 'out'}", "--memory=sweep", "--steps=5", "--metrics=mse,psnr,ssim"]
    capped = ["sh", "-c", f'ulimit -v {kilobytes} && exec "$@"', "sh"]
    with (root / "log").open("w") as log:
        process = subprocess.Popen([*capped, sys.executable, "-m", "benchmarks.mind", *words], stderr=log)
    _, status, usage = os.wait4(process.pid, 0)
    return os.waitstatus_to_exitcode(status), usage.ru_maxrss / 1e6


def test_more_data(race: Race, figure: Callable[[str], None], tmp_path: Path) -> None:
    sizes = {"2 + 2 clips of 200 frames": (2, 200), "10 times the clips": (20, 200), "10 times the length": (2, 2000)}
    for name, size in sizes.items():
        _clips(tmp_path / name, *size)
    first, *others = sizes
    runs = {name: functools.partial(_run, tmp_path / name) for name in sizes}
    found = race(f"a run on {first}", runs[first], {name: runs[name] for name in others}, 1, 0)
    for name, (status, peak) in zip(sizes, found):
        figure(f"{name}: a peak of {peak:.2f} GB")
        assert status == 0


def test_oversized_input(race: Race, tmp_path: Path) -> None:
    """8 GB of JSON, JSON nested a million deep, a video of 100 GB, and one 8,200 pixels wide, all at once."""
    _clips(tmp_path, 2, 4)
    train, test = tmp_path / "1st_data/train", tmp_path / "1st_data/test/mem_test"
    os.truncate(train / "0/action.json", 8 * 2**30)
    (train / "2/action.json").write_text("[" * 10**6)
    os.truncate(test / "1/video.mp4", 100 * 2**30)
    video.write(test / "3/video.mp4", [torch.zeros(16, 8200, 3, dtype=torch.uint8)], Fraction(24))
    [(status, _)] = race("refusing oversized input under a 4 GB cap", lambda: _run(tmp_path, _FOUR_GB), {}, 5)
    shutil.rmtree(tmp_path / "1st_data")  # the files are sparse, and a backup might not keep them so
    assert status == 2 and (tmp_path / "log").read_text().count("limit of") == 4
