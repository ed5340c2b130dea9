"""Whole commands on a real GPU: the default run beside the same machine's CPU, and Wan's size on a small card."""

import gc
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from benchmarks.datasets import video
from memops import CausalModel, harness
from memops.causal.model import CausalConfig
from memops.config import Choice
from tests.random_weights import save_vggt, save_wan

ROOT = Path(__file__).parents[2]
Figure = Callable[[str], None]
_GB, _GIB = 1e9, 2**30
_OVERHEAD_GIB = 1
"""What CUDA itself, and a desktop, take of a card."""

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(scope="module")
def wan(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("wan")
    save_wan(folder)
    return folder


@contextmanager
def _on_a_card_of(gibibytes: int, figure: Figure) -> Iterator[None]:
    """Let torch take no more than such a card would give it, and note the time and the peak."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    share = (gibibytes - _OVERHEAD_GIB) * _GIB / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(min(share, 1.0))
    began = time.perf_counter()
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    seconds, peak = time.perf_counter() - began, torch.cuda.max_memory_allocated() / _GB
    figure(f"on a card of {gibibytes} GB: {seconds:.0f} s in all, with a peak of {peak:.1f} GB")


def test_the_default_run(figure: Figure, tmp_path: Path) -> None:
    scores = {}
    for device in ("cuda", "cpu"):
        out, began = tmp_path / device, time.perf_counter()
        command = [sys.executable, "-m", "benchmarks.mind", "--device", device, "--out", str(out)]
        subprocess.run(command, cwd=ROOT, check=True)
        seconds = time.perf_counter() - began
        gim = json.loads((out / "results.json").read_text(encoding="utf-8"))["rows"][0]
        scores[device], training = gim["metrics"]["psnr"], gim["cost"]["train_seconds"]
        figure(f"the default run on {device}: {seconds:.0f} s, {training:.1f} of training; {scores[device]:.2f} dB")
    assert scores["cuda"] == pytest.approx(scores["cpu"], abs=0.5)


def test_two_steps_of_the_gpu_preset(wan: Path, figure: Figure, tmp_path: Path) -> None:
    save_vggt(tmp_path / "vggt")
    settings = {"model.base": str(wan), "teacher.model": str(tmp_path / "vggt"), "score.download": False}
    settings |= {"world.train_clips": 2, "world.test_clips": 1, "world.future": 64, "monitor.clips": 0}
    with _on_a_card_of(24, figure):
        row = harness.run("gim", preset="gpu", steps=2, settings=settings, out=tmp_path / "run").rows[0]
    assert row.cost is not None and len(row.curve) == 2
    figure(f"two steps of the gpu preset: {row.cost.train_seconds:.1f} s; a chunk: {row.cost.chunk_seconds:.2f} s")


def test_a_causal_wan_with_longlives_window(wan: Path, figure: Figure, tmp_path: Path) -> None:
    with torch.device("cuda"):  # where random weights are drawn faster
        model = CausalModel(CausalConfig(backbone={}, codec=Choice("wan"), base=str(wan))).cpu()
    with _on_a_card_of(12, figure):
        made = harness.generate(model, policy="sink:budget=9", caption="A room", frames=81, out=tmp_path)
    assert video.probe(made.video).frames == 81
