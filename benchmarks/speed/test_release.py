"""Stages and whole commands, beside the last release's. They need a git clone, and an idle machine."""

import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from subprocess import PIPE

import attrs
import psutil
import pytest

from benchmarks.speed.cpu_times import STAGES

RELEASE = "ca119cc"
ROOT = Path(__file__).parents[2]
Figure = Callable[[str], None]
_SAMPLE_SECONDS = 0.5
_ROUNDS = 5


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


def _in_turn(before: Callable[[int], float], now: Callable[[int], float]) -> str:
    """Time the two in alternating rounds, and describe the ratios of their times."""
    ratios = []
    for number in range(_ROUNDS):
        seconds = {call: call(number) for call in ((before, now) if number % 2 else (now, before))}
        ratios.append(seconds[now] / seconds[before])
    return f"{statistics.median(ratios):.2f} of the release's time ({min(ratios):.2f}–{max(ratios):.2f})"


@contextmanager
def _stopwatch(source: Path, models: Path) -> Iterator[Callable[[str], float]]:
    """Start `cpu_times.py` on the code in `source`, and give a function from a stage's name to its CPU seconds."""
    command = [sys.executable, str(Path(__file__).with_name("cpu_times.py")), str(models)]
    environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=source, env=environment, stdin=PIPE, stdout=PIPE, text=True) as process:

        def seconds(stage: str) -> float:
            assert process.stdin and process.stdout
            print(stage, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield seconds


def test_each_stage(release: Path, figure: Figure, tmp_path: Path) -> None:
    with _stopwatch(release, tmp_path) as before, _stopwatch(ROOT, tmp_path) as now:
        for stage in STAGES:
            before(stage), now(stage)  # to warm up. The release goes first, and so writes the models that both load.
            figure(f"{stage}: {_in_turn(lambda _, s=stage: before(s), lambda _, s=stage: now(s))}")  # type: ignore[misc]


def test_all_but_training(release: Path, figure: Figure, tmp_path: Path) -> None:
    def seconds(source: Path, number: int) -> float:
        out = tmp_path / f"{source.name}-{number}"
        return _run(source, out, "--memory", "gim,context-as-memory,framepack,ssm", "--steps", "1").seconds

    figure(f"four memories, one step: {_in_turn(partial(seconds, release), partial(seconds, ROOT))}")


def test_the_default_run(figure: Figure, tmp_path: Path) -> None:
    figure(f"the default run: {_run(ROOT, tmp_path / 'default')}")
    figure(f"the same again: {_run(ROOT, tmp_path / 'default')}")
    figure(f"with 250 steps: {_run(ROOT, tmp_path / 'short', '--steps', '250')}")
