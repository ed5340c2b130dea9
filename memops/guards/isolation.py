"""Keeps one plugin's changes to torch's global settings from reaching other code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..errors import MemopsError


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)  # naming the CPU would slow every call


_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "default device": (torch.get_default_device, _set_default_device),
    "gradient mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "deterministic mode": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
}


@contextmanager
def isolated() -> Iterator[None]:
    """A block that changes a global setting of torch fails with that cause, and the setting is put back."""
    before = {name: read() for name, (read, _) in _SETTINGS.items()}
    try:
        yield
    except SystemExit as error:
        raise MemopsError(f"it called sys.exit({error.code!r})") from error
    finally:
        changed = [name for name, (read, _) in _SETTINGS.items() if read() != before[name]]
        for name in changed:
            _SETTINGS[name][1](before[name])
        if changed:  # this replaces any error of the block, which is probably its consequence
            raise MemopsError(f"it changed torch's {' and '.join(changed)}, which would affect every other row")
