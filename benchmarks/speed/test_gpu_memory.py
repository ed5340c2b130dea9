"""At full size, with a whole MIND clip as history, every built-in memory fits the card that its preset is for.

The bytes are counted on the tests' simulated GPU, so this needs a checkout, and a machine with no real one.
"""

import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from memops.operators import MEMORIES

ROOT = Path(__file__).parents[2]
_WEIGHTS_GB = 4 * 1.4
"""Wan's 1.4 billion, in float32. Training all of them also holds their gradients and two moments."""


@pytest.mark.parametrize(("preset", "least", "most"), [("paper", 4 * _WEIGHTS_GB, 72), ("gpu", 0, 14)])
def test_every_memory_fits(figure: Callable[[str], None], preset: str, least: float, most: float) -> None:
    command = [sys.executable, "-m", "tests.simulated.count", "--preset", preset]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if "cannot simulate a GPU" in done.stderr:
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stderr
    lines = re.findall(r"`(.+)` \| ([\d.]+) \| \S+ \| ([\d.]+) ", done.stdout)
    assert [memory for memory, _, _ in lines] == list(MEMORIES)
    for memory, training, generating in lines:
        figure(f"{memory}, {preset}: {training} GB to train, and {generating} GB to generate")
        assert least < float(training) <= most and float(generating) <= 14, memory
