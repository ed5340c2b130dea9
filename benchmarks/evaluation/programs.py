"""Other people's programs, which run in environments of their own and never through a shell."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from memops import MemopsError

_PLACE_IN_A_CLUSTER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_SECONDS_TO_DIE = 5
"""A killed process takes a moment to free its memory. The wait has an end, since a container may never reap it."""


def find(name: str, remedy: str) -> str:
    """Find a program by its path or on the PATH, or raise an error that ends in `remedy`."""
    if found := shutil.which(os.path.expanduser(name)):  # noqa: PTH111 (a Path would drop the "./" of "./vipe")
        return found
    raise MemopsError(f"'{name}' is not a program. {remedy}")


def environment(every_gpu: bool = False) -> dict[str, str]:
    """Copy our variables for a program that runs alone.

    It sees only the GPU that this process uses, unless it asks for `every_gpu` and no other process shares them.
    """
    variables = {name: value for name, value in os.environ.items() if name not in _PLACE_IN_A_CLUSTER}
    if torch.cuda.is_initialized() and (not every_gpu or "WORLD_SIZE" in os.environ):
        index, visible = torch.cuda.current_device(), variables.get("CUDA_VISIBLE_DEVICES")
        variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index].strip() if visible else str(index)
    return variables


def _end(process: subprocess.Popen) -> None:
    """Kill a program with all that it started, such as the workers of torchrun, which would keep their GPUs."""
    children = []
    with suppress(psutil.NoSuchProcess):
        children = psutil.Process(process.pid).children(recursive=True)
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    process.kill()
    process.wait()
    psutil.wait_procs(children, timeout=_SECONDS_TO_DIE)


def run(words: Sequence[str], *, folder: Path, log: Path, timeout: float) -> int | None:
    """Run a program in `folder`, with all its output going to `log`. Returns its exit status, or None on a timeout."""
    torch.cuda.empty_cache()  # what torch keeps in reserve, no other process can use
    variables = environment(every_gpu=True)
    with log.open("wb") as output:
        process = subprocess.Popen(
            words, cwd=folder, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.poll() is None:
            _end(process)
