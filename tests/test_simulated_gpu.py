"""Runs the tests in `simulated/`. The simulated GPU changes torch for good, so each file gets a process of its own.

To run some of them directly: pytest tests/simulated/gpu_components.py -k gim
To run them on a real GPU: MEMOPS_REAL_GPU=1 pytest tests/simulated/*gpu*.py
"""

import pytest
import warm
from helpers import ROOT
from simulated.device import missing

FILES = sorted(ROOT.glob("tests/simulated/gpu_*.py"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_on_the_simulated_gpu(file):
    if reason := missing():
        pytest.skip(f"cannot simulate a GPU: {reason}")
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--disable-plugin-autoload"]
    assert "skipped" not in warm.run("-m", "pytest", *options, file)
