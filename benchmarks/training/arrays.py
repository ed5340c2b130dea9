"""float16 arrays on disk, written a row at a time and read by spans of rows.

A checksum follows the values, where numpy ignores it. No file stays open or mapped,
since Windows could then neither replace nor delete it.
"""

import functools
import math
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import attrs
import numpy as np
import torch
from torch import Tensor

from memops import MemopsError
from memops.files.storage import atomic

from ..support.damaged_files import read_or_discard

_TYPE, _BYTES_A_VALUE = "<f2", 2


@functools.lru_cache(maxsize=2**16)
def _verified_shape(path: Path, _version: tuple[int, ...]) -> tuple[int, ...]:
    """Raise ValueError or EOFError for a file that is cut short, or whose values are not those written."""
    values = np.load(path, mmap_mode="r", allow_pickle=False)
    with path.open("rb") as file:
        file.seek(values.offset + values.nbytes)
        stored = file.read()  # versions before 0.3.0 wrote none
    if stored and stored != _as_bytes(zlib.crc32(values.data)):
        raise ValueError("its checksum does not match")
    return values.shape


def _as_bytes(checksum: int) -> bytes:
    return checksum.to_bytes(4, "little")


def _shape(path: Path) -> tuple[int, ...]:
    stat = path.stat()
    return _verified_shape(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


def stored_shape(path: Path) -> tuple[int, ...] | None:
    """None if the file is absent, or was damaged and is now gone."""
    return read_or_discard(path, _shape)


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
            np.lib.format.write_array_header_1_0(file, {"descr": _TYPE, "fortran_order": False, "shape": self.shape})
            count, checksum = 0, 0
            for count, row in enumerate(rows(), 1):  # noqa: B007
                if tuple(row.shape) != self.shape[1:]:
                    raise MemopsError(f"expected values of shape {list(self.shape[1:])}, not {list(row.shape)}")
                values = row.detach().half().cpu().numpy().tobytes()
                checksum = zlib.crc32(values, checksum)
                file.write(values)
            if count != self.shape[0]:
                raise MemopsError(f"expected {self.shape[0]} values of shape {list(self.shape[1:])}, not {count}")
            file.write(_as_bytes(checksum))
        return self

    @functools.cached_property
    def _header_bytes(self) -> int:
        """Read once, since numpy takes longer over a header than over a small span."""
        return np.load(self.path, mmap_mode="r", allow_pickle=False).offset

    def __getitem__(self, span: slice) -> Tensor:
        start, stop, step = span.indices(self.shape[0])
        shape = (max(stop - start, 0), *self.shape[1:])
        skipped_bytes = _BYTES_A_VALUE * start * math.prod(shape[1:])
        try:
            values = np.fromfile(self.path, _TYPE, math.prod(shape), offset=self._header_bytes + skipped_bytes)
            rows = values.reshape(shape)[::step]
        except (ValueError, EOFError):
            raise MemopsError(f"{self.path}: was cut short during the run. Run the same command again.") from None
        return torch.from_numpy(rows).float()
