"""float16 arrays on disk, written a row at a time and read by memory mapping."""

import functools
import math
from collections.abc import Callable, Iterable
from pathlib import Path

import attrs
import numpy as np
import torch
from torch import Tensor

from memops import MemopsError
from memops.storage import atomic

from ..experiment.damage import read_or_discard

_BYTES_A_VALUE = 2


def _map(path: Path) -> np.ndarray:
    """Raises ValueError or EOFError for a file that is shorter than its header says."""
    return np.load(path, mmap_mode="r", allow_pickle=False)


@functools.lru_cache(maxsize=128)  # each holds a file open
def _kept_open(path: Path, _version: tuple[int, int]) -> np.ndarray:
    return _map(path)


def stored_shape(path: Path) -> tuple[int, ...] | None:
    """None if the file is absent, or was damaged and is now gone."""
    array = read_or_discard(path, _map)
    return None if array is None else array.shape


@attrs.frozen
class Array:
    path: Path
    shape: tuple[int, ...]

    @property
    def missing_bytes(self) -> int:
        return 0 if self.path.exists() else _BYTES_A_VALUE * math.prod(self.shape)

    def fill(self, rows: Callable[[], Iterable[Tensor]]) -> "Array":
        """Write the rows, unless the whole file is there."""
        if stored_shape(self.path) == self.shape:
            return self
        with atomic(self.path) as draft, draft.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f2", "fortran_order": False, "shape": self.shape})
            count = 0
            for count, row in enumerate(rows(), 1):  # noqa: B007
                if tuple(row.shape) != self.shape[1:]:
                    raise MemopsError(f"expected values of shape {list(self.shape[1:])}, not {list(row.shape)}")
                file.write(row.detach().half().cpu().numpy().tobytes())
            if count != self.shape[0]:
                raise MemopsError(f"expected {self.shape[0]} values of shape {list(self.shape[1:])}, not {count}")
        return self

    def __getitem__(self, index: slice) -> Tensor:
        status = self.path.stat()
        mapped = _kept_open(self.path, (status.st_ino, status.st_mtime_ns))
        return torch.from_numpy(mapped[index].astype(np.float32))
