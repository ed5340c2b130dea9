"""Time memops, stock diffusers and the GIM-World release's way on one GPU, at Wan2.1-1.3B's size."""

import argparse
import functools
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version

import torch

from ..planning.presets import PRESETS
from ..support.messages import log
from .timing import Comparison, table
from .ways import Bench, Job, Way
from .workloads import Size

_SMALL = Size(width=64, layers=2, frames=2, pixels=(64, 96), keep=6, text_width=32)
_WAYS: Mapping[str, tuple[Way, bool]] = {
    "ours, compiled": ("ours", True),
    "ours": ("ours", False),
    "stock diffusers, compiled": ("stock", True),
    "stock diffusers": ("stock", False),
    "the release's way": ("release", False),
}
_FLOAT32_TOLERANCE, _BFLOAT16_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 0.05, 0.15
_SECONDS_TO_START_AND_PRINT = 30


def _bench(preset: str, device: torch.device, small: bool) -> Bench:
    """Take the frames, their size and any LoRA from a preset."""
    model = PRESETS[preset]["model"]
    size = Size(frames=model.get("chunk", Size().frames), pixels=tuple(model.get("size", Size().pixels)))
    rank = PRESETS[preset].get("backbone wan", {}).get("lora_rank", 0)
    return Bench(_SMALL if small else size, device, rank)


def _comparisons(device: torch.device, small: bool, compiled: bool) -> list[Comparison]:
    """List what to time. What matters most comes first, and what is slowest last, since time may run out."""
    benches = {preset: _bench(preset, device, small) for preset in ("gpu", "paper")}

    def compare(work: str, preset: str, ways: Mapping[str, Callable[[], Job]], tolerance: float) -> Comparison:
        tolerance = tolerance if device.type == "cuda" else _FLOAT32_TOLERANCE
        return Comparison(work, f"{benches[preset].tokens:,} (`{preset}`)", ways, tolerance)

    def each_way(
        work: str,
        preset: str,
        make: Callable[[Bench, Way, bool], Job],
        without: Way | None = None,
        compiles: bool = compiled,
        tolerance: float = _BFLOAT16_TOLERANCE,
    ) -> Comparison:
        ways = {
            name: functools.partial(make, benches[preset], way, is_compiled)
            for name, (way, is_compiled) in _WAYS.items()
            if way != without and (compiles or not is_compiled)
        }
        return compare(work, preset, ways, tolerance)

    attention = benches["paper"].attention
    kernels = {"torch's": lambda: attention("sdpa"), "xformers'": lambda: attention("xformers")}
    return [
        each_way("A denoising step", "gpu", Bench.denoising_step),
        each_way("A denoising step", "paper", Bench.denoising_step),
        compare("One layer's attention", "paper", kernels, _BFLOAT16_TOLERANCE),
        each_way("GIM's encoder", "paper", Bench.encoder, without="stock", compiles=False),
        each_way("A training step, with LoRA", "gpu", Bench.training_step, tolerance=_GRADIENT_TOLERANCE),
        each_way("A causal block", "gpu", Bench.causal_block, without="release"),
        each_way("A causal block", "paper", Bench.causal_block, without="release"),
        each_way("A training step", "paper", Bench.training_step, tolerance=_GRADIENT_TOLERANCE),
    ]


def _parse(argv: Sequence[str] | None, on_gpu: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model, to try the command without a GPU")
    parser.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        default=on_gpu,
        help="time compiled ways too (default: on a GPU)",
    )
    parser.add_argument("--minutes", type=float, default=8.0, help="print the table after this long (default: 8)")
    args = parser.parse_args(argv)
    if not on_gpu and not args.small:
        parser.error("there is no GPU. Add --small to try the command on a CPU.")
    if not 0 < args.minutes < float("inf"):
        parser.error("--minutes must be a positive number")
    return args


def _report(comparisons: Sequence[Comparison], device: torch.device) -> int:
    """Print the table, and return the exit status."""
    machine = torch.cuda.get_device_name() if device.type == "cuda" else "A CPU, whose times say nothing about a GPU"
    print(f"{machine}; torch {torch.__version__}, diffusers {version('diffusers')}\n")
    print("\n".join(table(comparisons)))
    timings = [timing for comparison in comparisons for timing in comparison.timings.values()]
    if any(timing.is_wrong for timing in timings):
        print("\nA way failed, or its result is wrong.", flush=True)
        return 1
    compared = sum(timing.error is not None for timing in timings)
    print(f"\nOf {compared} compared, every result agrees." if compared else "\nNothing was compared.", flush=True)
    return 0 if compared else 1


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv, on_gpu=torch.cuda.is_available())
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    comparisons = _comparisons(device, args.small, args.compile)

    def run() -> None:
        for comparison in comparisons:
            comparison.run(device)

    # Neither a compiler nor a GPU can be interrupted, so the work has a thread that can be left behind.
    worker = threading.Thread(target=run, daemon=True)
    worker.start()
    try:
        worker.join(max(60 * args.minutes - _SECONDS_TO_START_AND_PRINT, 30 * args.minutes))
    except KeyboardInterrupt:
        log.warning("stopped")
        _report(comparisons, device)
        os._exit(130)
    if worker.is_alive():
        log.warning("time is up. Raise --minutes, or add --no-compile, for the rest.")
        os._exit(_report(comparisons, device))
    return _report(comparisons, device)


if __name__ == "__main__":
    sys.exit(main())
