"""Whole commands with their default flags, beside version 0.1.0's. They need a git clone, and an idle machine."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import attrs
import psutil
import pytest

RELEASE = "4a7edd7"
ROOT = Path(__file__).parents[2]
Figure = Callable[[str], None]
_SAMPLE_SECONDS = 0.5


@attrs.frozen
class Run:
    """`gigabytes` is the peak of all its processes together, with shared libraries counted in each."""

    seconds: float
    gigabytes: float
    psnr: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.gigabytes:.2f} GB, gim {self.psnr:.2f} dB"


def _resident_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
    return 0


def _run(source: Path, out: Path, *words: str) -> Run:
    command = [sys.executable, "-m", "benchmarks.mind", *words, "--out", str(out)]
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    sizes, ended, began = [0], threading.Event(), time.perf_counter()
    process = psutil.Popen(command, cwd=source, env=environment | {"PYTHONPATH": str(source)})

    def watch() -> None:
        while not ended.wait(_SAMPLE_SECONDS):
            sizes.append(_resident_bytes(process))

    threading.Thread(target=watch, daemon=True).start()
    status = process.wait()
    seconds = time.perf_counter() - began
    ended.set()
    assert status == 0
    rows = json.loads((out / "results.json").read_text(encoding="utf-8"))["rows"]
    return Run(seconds, max(sizes) / 1e9, next(row["metrics"]["psnr"] for row in rows if row["name"] == "gim"))


@pytest.fixture(scope="module")
def release(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"needs a clone with commit {RELEASE}")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", str(folder)], check=True)
    return folder


def test_all_but_training(release: Path, figure: Figure, tmp_path: Path) -> None:
    words = ("--memory", "gim,context-as-memory,framepack,ssm", "--steps", "1")
    before, now = _run(release, tmp_path / "before", *words), _run(ROOT, tmp_path / "now", *words)
    figure(f"four memories, one step: {now.seconds / before.seconds:.2f} of the release's time ({now}; {before})")


def test_the_default_run(release: Path, figure: Figure, tmp_path: Path) -> None:
    before, now = _run(release, tmp_path / "before"), _run(ROOT, tmp_path / "now")
    figure(f"the default run: {now.seconds / before.seconds:.2f} of the release's time ({now}; {before})")
    figure(f"the same again: {_run(ROOT, tmp_path / 'now')}")
    figure(f"with 250 steps: {_run(ROOT, tmp_path / 'short', '--steps', '250')}")
