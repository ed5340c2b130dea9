import os

import pytest
import torch


@pytest.fixture(autouse=True)
def gpu():
    """Every test in this folder has a GPU: the simulated one, or with MEMOPS_REAL_GPU=1 the machine's."""
    from .device import CUDA, missing, simulated_gpu

    if os.environ.get("MEMOPS_REAL_GPU"):
        assert torch.cuda.is_available(), "MEMOPS_REAL_GPU is set, and torch sees no GPU"
        yield CUDA
        return
    if reason := missing():
        pytest.skip(f"cannot simulate a GPU: {reason}")
    with simulated_gpu() as device:
        yield device


@pytest.fixture
def simulated_only():
    if os.environ.get("MEMOPS_REAL_GPU"):
        pytest.skip("it is about the simulated GPU, or counts with it")
