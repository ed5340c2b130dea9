"""Whole commands on more clips, longer clips, more rows and oversized input. They need Linux."""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import attrs
import torch

from benchmarks.datasets import video
from benchmarks.datasets.records import write_records
from benchmarks.report import publish
from benchmarks.speed.workloads import walk
from memops import harness

Race = Callable[..., list[Any]]
_FOUR_GB = 4 * 2**20
_PEAKS = r"""
import pathlib, re, sys
from benchmarks.mind.cli import main
for root in sys.argv[1:]:
    words = "--memory recent --steps 0 --metrics psnr --set model.chunk=20 --set sampler.steps=1 --jobs 1".split()
    assert main([*words, "--data", root, "--out", f"{root}/out"]) == 0
    print("peak", re.search(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
"""Runs on each folder in turn, and prints the process's peak so far, in kB."""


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


def test_memory_for_pixels_does_not_grow_with_the_clip(figure: Callable[[str], None], tmp_path: Path) -> None:
    """Holding the longer clip would take 200 MB more."""
    roots = {frames: tmp_path / str(frames) for frames in (200, 2000)}
    for frames, root in roots.items():
        folder = root / "1st_data/test/mem_test/a"
        shades = (torch.full((144, 256, 3), 8 * i % 256, dtype=torch.uint8) for i in range(frames))
        video.write(folder / "video.mp4", shades, Fraction(24))
        write_records(folder / "action.json", walk(frames), torch.zeros(frames, 4).long(), frames - 100, None)
    command = [sys.executable, "-c", _PEAKS, *map(str, roots.values())]
    printed = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True)
    short, long = map(int, re.findall(r"^peak (\d+)", printed, re.MULTILINE))
    figure(f"a context of 1,900 frames takes {(long - short) / 1e3:.0f} MB more than one of 100")
    assert long - short < 60_000


class Panning(harness.Dataset):
    """Clips with 360 frames to draw, of a busy texture, which compress about as badly as a game's footage."""

    def clips(self, split: str, options: Any) -> list[Any]:
        scene = video.resize(torch.randint(256, (24, 200, 3), generator=torch.Generator()).byte(), (48, 400))
        frames = torch.stack([scene.roll(2 * i, 1)[:, :64] for i in range(370)])
        return [harness.Clip.from_frames(f"{split}-{n}", frames.roll(n, 1), walk(370), 10) for n in range(3)]


def test_the_report_stays_small_enough_to_mail(figure: Callable[[str], None], tmp_path: Path) -> None:
    rows, clips = 30, 200

    def truth_like(clip: Any) -> Any:
        return Panning().clips("", None)[0].pixels(None, clip.mark)

    results = harness.evaluate(truth_like, data=Panning, metrics="psnr", out=tmp_path)
    row, views = results.row("truth_like"), results.views["1st"]
    unseen = [attrs.evolve(row.clips[0], name=f"more-{n}", preview=None) for n in range(clips - len(row.clips))]
    views |= {clip.name: attrs.evolve(views["mem_test-0"], path=None, preview=None) for clip in unseen}
    results.rows = [attrs.evolve(row, name=f"model {n}", clips=row.clips + unseen) for n in range(rows)]
    publish.publish(tmp_path, results)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    figure(f"the report of {rows} rows of {clips} clips: {len(page) / 1e6:.1f} MB")
    assert len(page) < 15e6 and page.count("<video") > rows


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
