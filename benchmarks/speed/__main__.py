"""Check a GPU machine on random weights of the paper's size: `python -m benchmarks.speed`."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from memops import MemopsError, create_objective
from memops.attention import attend
from memops.learner import Batch, Learner

from ..training import optimisers
from ..training.acceleration import inference
from ..training.config import TrainConfig
from ..training.processes import Cluster
from .workloads import Size, Workload

_SMALL = Size(width=64, layers=2, frames=2, pixels=(64, 96), keep=6, steps=4, text_width=32)
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _measure(name: str, call: Callable[[], Any], warmup: bool = True) -> tuple[Any, float, float]:
    """Prints and returns a call's result, its seconds, and the peak device memory in GB."""
    if warmup:
        call()
    if cuda := _DEVICE == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    began, result = time.perf_counter(), call()
    if cuda:
        torch.cuda.synchronize()
    seconds, peak = time.perf_counter() - began, torch.cuda.max_memory_allocated() / 1e9 if cuda else float("nan")
    print(f"  {name}: {seconds:.3f} s" + f", {peak:.1f} GB" * cuda, flush=True)
    return result, seconds, peak


def _agrees(name: str, found: Tensor, wanted: Tensor, tolerance: float) -> bool:
    error = float((found.float() - wanted.float()).norm() / wanted.float().norm())
    print(f"  {name}: relative error {error:.1e}, {'within' if error <= tolerance else 'OVER'} {tolerance:g}")
    return error <= tolerance


def _attention(size: Size) -> bool:
    print("attention")
    tokens = 2 * size.frames * size.pixels[0] * size.pixels[1] // 256
    q, k, v = torch.randn(3, 1, tokens, max(size.width // 128, 1), 128, device=_DEVICE, dtype=torch.bfloat16)
    wanted, sdpa, _ = _measure("sdpa", lambda: attend(q, k, v, "sdpa"))
    try:
        found, seconds, _ = _measure("xformers", lambda: attend(q, k, v, "xformers"))
    except MemopsError as error:
        print(f"  not compared: {error}")
        return True
    print(f"  xformers is {sdpa / seconds:.2f}× as fast as SDPA. Choose with --set backbone.attention.")
    return _agrees("xformers against SDPA", found, wanted, 0.02)


@torch.no_grad()
def _generation(size: Size, compiled: bool) -> bool:
    print("a denoising step")
    work, half = Workload(size, _DEVICE), torch.bfloat16 if _DEVICE == "cuda" else torch.float32
    wanted, slow, _ = _measure("baseline, float32", work.baseline_step())
    stock = _measure(f"stock diffusers, {half}", work.stock_step(half))[1]
    slow_encoder = _measure("baseline encoder", work.baseline_encoder)[1]
    with inference(work.model, torch.device(_DEVICE), bfloat16=True, compiled=compiled):
        found, ours, _ = _measure(f"ours, {half}", work.step())
        print(f"  ours is {slow / ours:.2f}× the baseline (target 3) and {stock / ours:.2f}× stock (target 1.1)")
        print(f"  the encoder is {slow_encoder / _measure('our encoder', work.encoder)[1]:.2f}× the baseline (1.5)")
        print("a chunk")
        first, late = (_measure(f"chunk {n}", work.rollout_chunk(n), warmup=False) for n in (1, 100))
        print(f"  chunk 100 takes {late[1] / first[1]:.2f}× the time (target 1.1)")
        if _DEVICE == "cuda":
            print(f"  and {late[2] / first[2]:.2f}× the device memory (target 1.1, and at most 24 GB)")
    work = Workload(size, _DEVICE, memory_attention="cached")
    with inference(work.model, torch.device(_DEVICE), bfloat16=True, compiled=compiled):
        work.step()()
        cached = _measure("cached", work.rollout_chunk(1), warmup=False)[1]
        print(f"  cached is {first[1] / cached:.2f}× joint (target 1.7)")
    return _agrees(f"{half} against the baseline", found, wanted, 0.05)


def _training(size: Size) -> bool:
    print("a training step, on one sample")
    work, config = Workload(size, _DEVICE), TrainConfig()
    learner = Learner(
        work.model, {"geometry": create_objective("geometry", width=size.width, grid=(21, 37), channels=1024)}
    )
    module, (optimiser,) = Cluster().prepare(learner.train(), config), optimisers.build(learner, config)
    target, features = work.frames(size.frames), {"history": torch.randn(1, 1, 21, 37, 1024)}
    noise, probe = torch.randn_like(target.latents), work.history.cameras.take([0])
    batch = Batch(work.history, target, noise, torch.tensor([0.5]), probe, features, work.text, read_seed=0)

    def step() -> Tensor:
        with torch.autocast(_DEVICE, torch.bfloat16, enabled=_DEVICE == "cuda"):
            loss = torch.stack(list(module(batch).values())).sum()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    loss = _measure("forward, backward and AdamW", step)[0]
    print(f"  loss {float(loss):.3f}")
    return bool(loss.isfinite())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model, to try the command without a GPU")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    args = parser.parse_args(argv)
    if _DEVICE == "cpu" and not args.small:
        parser.error("there is no GPU. Add --small to try the command on a CPU.")
    size = _SMALL if args.small else Size()
    print(torch.cuda.get_device_name() if _DEVICE == "cuda" else "CPU: these times say nothing about a GPU")
    passed = [_attention(size), _generation(size, _DEVICE == "cuda" and not args.no_compile), _training(size)]
    print("every result agrees" if all(passed) else "a result is wrong: see above")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
