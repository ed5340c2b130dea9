"""Run with `pytest benchmarks/speed`, on an idle machine. Results are checked; times are only reported."""

import functools
import tracemalloc
from collections.abc import Callable
from typing import Any

import attrs
import pytest
import torch
from torchmetrics.functional.image import structural_similarity_index_measure

from benchmarks.evaluation.metrics.ssim import ssim
from benchmarks.speed import baseline
from benchmarks.speed.cpu_times import ENCODER, STEP
from benchmarks.speed.workloads import Size, Workload, flops, walk
from memops import prune

Race = Callable[..., list[Any]]


def _baseline_picks(count: int) -> Callable[[], list[int]]:
    c2w = walk(count).c2w[0].numpy()
    return lambda: baseline.prune(c2w[:, :3, 3], c2w[:, :3, 1], 200)


def test_pruning(race: Race) -> None:
    cameras = walk(1088)
    rivals = {"baseline": _baseline_picks(1088), "ours with the chord kernel": lambda: prune(cameras, 200)}
    title = "pruning 1,088 latents to 200"
    ours, theirs, chord = race(title, lambda: prune(cameras, 200, kernel="up-angle"), rivals, 9)
    assert ours[0].tolist() == theirs
    assert ours.unique().numel() == chord.unique().numel() == 200


def test_pruning_a_long_history(race: Race, figure: Callable[[str], None]) -> None:
    title, cameras = "pruning 10,880 latents to 200", walk(10880)
    ours, theirs = race(title, lambda: prune(cameras, 200), {"baseline at 1,500": _baseline_picks(1500)}, 3)
    assert ours.unique().numel() == len(set(theirs)) == 200
    tracemalloc.start()
    prune(cameras, 200)
    figure(f"{title}: a peak of {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
    tracemalloc.stop()


def test_encoder(race: Race) -> None:
    work = Workload(ENCODER)
    ours, theirs = race("GIM's encoder", work.encoder, {"baseline": work.baseline_encoder}, 7)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def test_flops_at_the_papers_size(figure: Callable[[str], None]) -> None:
    work = Workload(Size(), "meta")
    chunk, encoder = flops(work.prepare) + 50 * flops(work.step()), flops(work.encoder)
    figure(f"at the paper's size: {chunk / 1e15:.1f} PFLOP a chunk, and the encoder adds {encoder / chunk:.3%}")
    assert encoder < 0.002 * chunk


@pytest.mark.parametrize(("layers", "rounds"), [(4, 9), (30, 5)])
def test_step(race: Race, layers: int, rounds: int) -> None:
    work = Workload(attrs.evolve(STEP, layers=layers))
    rivals = {"baseline": work.baseline_step(), "stock diffusers": work.stock_step()}
    ours, theirs, _ = race(f"a denoising step, {layers} layers", work.step(), rivals, rounds)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("layers", "rounds"), [(4, 3), (30, 1)])
def test_cached_chunk(race: Race, layers: int, rounds: int) -> None:
    cached, joint = (Workload(attrs.evolve(STEP, layers=layers), memory_attention=way) for way in ("cached", "joint"))
    title = f"a chunk with cached memory, {layers} layers"
    chunks = race(title, cached.denoise_chunk, {"joint": joint.denoise_chunk}, rounds, 0)
    assert all(chunk.isfinite().all() for chunk in chunks)


@pytest.mark.parametrize("size", [attrs.evolve(STEP, steps=5), attrs.evolve(ENCODER, pixels=(64, 128))])
def test_long_rollout(race: Race, size: Size) -> None:
    """What grows is the pruning, which weighs most beside the smallest backbone."""
    work = Workload(size)
    title = f"a rollout's first chunk, at width {size.width} and {size.steps} steps"
    chunks = race(title, work.rollout_chunk(1), {"chunk 100": work.rollout_chunk(100)}, 7)
    assert [len(chunk) for chunk in chunks] == [size.frames] * 2


def test_ssim(race: Race, figure: Callable[[str], None]) -> None:
    a = torch.nn.functional.interpolate(torch.rand(1, 3, 90, 160), (720, 1280), mode="bilinear")
    b = (a + 0.05 * torch.randn_like(a)).clamp(0, 1)
    theirs: Any = functools.partial(structural_similarity_index_measure, data_range=1.0)
    found, _ = race("SSIM at 1280×720", lambda: ssim(a, b), {"torchmetrics": lambda: theirs(a, b)}, 9)
    error = abs(float(found) - float(theirs(a.double(), b.double())))
    figure(f"SSIM differs from torchmetrics' float64 result by {error:.1e}")
    assert error < 1e-4
