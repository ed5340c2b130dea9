"""Run with `pytest benchmarks/speed`, on an idle machine. Results are checked; times are only reported."""

import functools
import tracemalloc
from collections.abc import Callable
from typing import Any

import attrs
import pytest
import torch
from torchmetrics.functional.image import structural_similarity_index_measure

from benchmarks.metrics.ssim import ssim
from benchmarks.speed import baseline
from benchmarks.speed.workloads import Size, Workload, flops, walk
from memops import prune

Timed = Callable[..., Any]
STEP = Size(width=384, layers=4, frames=8, pixels=(128, 256), keep=8)
"""1,024 memory, 1,024 target and 512 text tokens."""
ENCODER = Size(width=128, layers=1, pixels=(128, 256), text_width=8)
"""The paper's 200 frames into 20, with about as many tokens a frame as channels."""


def _baseline_picks(count: int) -> Callable[[], list[int]]:
    c2w = walk(count).c2w[0].numpy()
    return lambda: baseline.prune(c2w[:, :3, 3], c2w[:, :3, 1], 200)


@pytest.mark.parametrize("way", ["baseline", "ours", "ours with the chord kernel"])
def test_pruning(timed: Timed, way: str) -> None:
    group, cameras = "pruning 1,088 latents to 200", walk(1088)
    if way == "baseline":
        assert timed(group, way, _baseline_picks(1088), 5) == prune(cameras, 200, kernel="up-angle")[0].tolist()
    else:
        kernel: Any = "up-angle" if way == "ours" else "chord"
        assert timed(group, way, lambda: prune(cameras, 200, kernel=kernel), 40).unique().numel() == 200


@pytest.mark.parametrize("way", ["baseline at 1,500", "ours"])
def test_pruning_a_long_history(timed: Timed, figure: Callable[[str], None], way: str) -> None:
    group, cameras = "pruning 10,880 latents to 200", walk(10880)
    if way != "ours":
        assert len(set(timed(group, way, _baseline_picks(1500)))) == 200
        return
    assert timed(group, way, lambda: prune(cameras, 200)).unique().numel() == 200
    tracemalloc.start()
    prune(cameras, 200)
    figure(f"{group}: a peak of {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
    tracemalloc.stop()


@pytest.mark.parametrize("way", ["baseline", "ours"])
def test_encoder(timed: Timed, way: str) -> None:
    work = Workload(ENCODER)
    found = timed("GIM's encoder", way, work.encoder if way == "ours" else work.baseline_encoder)
    torch.testing.assert_close(found, work.encoder(), atol=1e-3, rtol=1e-3)


def test_flops_at_the_papers_size(figure: Callable[[str], None]) -> None:
    work = Workload(Size(), "meta")
    chunk, encoder = flops(work.prepare) + 50 * flops(work.step()), flops(work.encoder)
    figure(f"at the paper's size: {chunk / 1e15:.1f} PFLOP a chunk, and the encoder adds {encoder / chunk:.3%}")
    assert encoder < 0.002 * chunk


@functools.lru_cache(maxsize=1)
def _workload(layers: int, attention: str) -> Workload:
    return Workload(attrs.evolve(STEP, layers=layers), memory_attention=attention)


@pytest.mark.parametrize("way", ["baseline", "stock diffusers", "ours"])
@pytest.mark.parametrize("layers", [4, 30])
def test_step(timed: Timed, layers: int, way: str) -> None:
    work = _workload(layers, "joint")
    step = {"baseline": work.baseline_step, "stock diffusers": work.stock_step, "ours": work.step}[way]()
    rounds, warmup = (5, 1) if layers == 4 else (2, 0)
    assert timed(f"a denoising step, {layers} layers", way, step, rounds, warmup).isfinite().all()


@pytest.mark.parametrize("attention", ["joint", "cached"])
@pytest.mark.parametrize(("layers", "steps"), [(4, 50), (30, 3)])
def test_cached_chunk(timed: Timed, layers: int, steps: int, attention: str) -> None:
    """50 steps of 30 layers take too long for one core, so there the prefill weighs on only three."""
    work = Workload(attrs.evolve(STEP, layers=layers, steps=steps), memory_attention=attention)
    group = f"a chunk with cached memory, {layers} layers, {steps} steps"
    assert timed(group, "ours" if attention == "cached" else attention, work.denoise_chunk, 1, 0).isfinite().all()


@pytest.mark.parametrize("number", [1, 100])
def test_long_rollout(timed: Timed, number: int) -> None:
    chunk = Workload(attrs.evolve(ENCODER, pixels=(64, 128))).rollout_chunk(number)
    assert len(timed("the first chunk of a rollout", "ours" if number == 1 else "chunk 100", chunk, 3, 0)) == 20


@pytest.mark.parametrize("way", ["torchmetrics", "ours"])
def test_ssim(timed: Timed, figure: Callable[[str], None], way: str) -> None:
    a = torch.nn.functional.interpolate(torch.rand(1, 3, 90, 160), (720, 1280), mode="bilinear")
    b = (a + 0.05 * torch.randn_like(a)).clamp(0, 1)
    theirs: Any = functools.partial(structural_similarity_index_measure, data_range=1.0)
    found = timed("SSIM at 1280×720", way, lambda: ssim(a, b) if way == "ours" else theirs(a, b), 5)
    if way == "ours":
        error = abs(float(found) - float(theirs(a.double(), b.double())))
        figure(f"SSIM differs from torchmetrics' float64 result by {error:.1e}")
        assert error < 1e-4
