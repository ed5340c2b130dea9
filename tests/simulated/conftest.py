import pytest


@pytest.fixture(autouse=True)
def gpu():
    """Every test in this folder has the simulated device."""
    from .device import missing, simulated_gpu

    if reason := missing():
        pytest.skip(f"cannot simulate a GPU: {reason}")
    with simulated_gpu() as device:
        yield device
