"""Runs the tests in `simulated/`. The simulated GPU changes torch for good, so they get a process of their own.

To run some of them directly: pytest tests/simulated/gpu_components.py -k gim
"""

import subprocess
import sys

import pytest
from helpers import ENV, ROOT
from simulated.device import missing


@pytest.mark.parametrize(
    "files",
    [
        ["gpu_simulator.py", "gpu_components.py", "gpu_waits.py", "gpu_policies.py", "gpu_commands.py"],
        ["gpu_memory_use.py", "gpu_causal.py"],
    ],
    ids=" ".join,
)
def test_on_the_simulated_gpu(files):
    if reason := missing():
        pytest.skip(f"cannot simulate a GPU: {reason}")
    paths = [ROOT / "tests/simulated" / name for name in files]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *paths]
    done = subprocess.run(command, cwd=ROOT, env=ENV, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
