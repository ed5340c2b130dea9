"""Files that are whole or absent, and are read within limits. Nothing here reads a pickle."""

import errno
import json
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import MemopsError, one_line

MAX_TEXT_BYTES = 64 * 2**20
MAX_NESTING = 32
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
DRAFTS = ".draft-*"
_DRAFT_NAME = re.compile(r"\.draft-(?P<host>\w+)-(?P<process>\d+)-\w+")
_HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"
_LONGEST_DRAFT_SECONDS = 24 * 3600
_CLOCK_SLACK_SECONDS = 2


class DiskFull(OSError):
    """Its `filename` could not be written. It keeps the system's `errno`."""

    def __str__(self) -> str:
        return (
            f"{self.filename}: cannot be written ({self.strerror}). Free some space on that disk and try again, "
            "or choose a folder on another."
        )


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Within this, a full disk is reported with `path`. The system's own error names no file."""
    try:
        yield
    except OSError as error:
        if isinstance(error, DiskFull) or error.errno not in _NO_SPACE:
            raise
        raise DiskFull(error.errno, error.strerror, str(path)) from error


def draft_name() -> str:
    """Name a new draft, a file or a folder, as this process's."""
    return f".draft-{_HOST}-{os.getpid()}-{uuid.uuid4().hex}"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which replaces `path` only if the block succeeds."""
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(draft_name())
        try:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _is_being_written(draft: Path) -> bool:
    """Two runs may fill one cache, even from two machines, so a draft's name says whose it is."""
    writer = _DRAFT_NAME.fullmatch(draft.name)
    if writer is None:
        return False
    last_written = draft.stat().st_mtime
    if writer["host"] != _HOST:
        return time.time() - last_written < _LONGEST_DRAFT_SECONDS
    try:
        process = psutil.Process(int(writer["process"]))
        is_another = process.create_time() > last_written + _CLOCK_SLACK_SECONDS  # numbers are used again
        return not is_another and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def remove_abandoned(drafts: Iterable[Path]) -> None:
    """Delete those of the drafts that a killed process was writing."""
    for draft in list(drafts):
        with suppress(FileNotFoundError, PermissionError, psutil.AccessDenied):  # finished just now, or another user's
            if not _is_being_written(draft):
                remove = shutil.rmtree if draft.is_dir() else os.unlink
                remove(draft)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, data: Any, indent: int | None = 1) -> None:
    write_text(path, json.dumps(data, indent=indent, allow_nan=False) + "\n")


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    if not path.is_file():
        raise MemopsError(f"{path}: no such file")
    if (size := path.stat().st_size) > limit:
        raise MemopsError(f"{path}: {size / 2**20:.0f} MB is over the limit of {limit / 2**20:.0f} MB")
    return path.read_bytes()


def read_json(path: Path, limit: int = MAX_TEXT_BYTES) -> dict[str, Any]:
    """The JSON object in a file, in any of JSON's encodings."""
    content = read_bytes(path, limit)
    too_deep = MemopsError(f"{path}: nested deeper than the limit of {MAX_NESTING} levels")
    try:
        data = json.loads(content)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise MemopsError(f"{path}: not valid JSON ({error})") from None
    if not isinstance(data, dict):
        raise MemopsError(f"{path}: expected a JSON object, not {type(data).__name__}")
    level: list[Any] = [data]
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        level = [child for child in children if child and type(child) in (dict, list)]
    if level:
        raise too_deep
    return data


def check_format(data: Mapping[str, Any], newest: int, path: Path) -> None:
    version = data.get("format")
    if type(version) is not int or version < 1:
        raise MemopsError(f"{path}: has no format version, so memops did not write it")
    if version > newest:
        raise MemopsError(f"{path}: format {version} is newer than this memops reads ({newest}). Upgrade memops.")


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name in sorted(tensors):
        content = tensors[name].detach().cpu().contiguous().flatten().view(torch.uint8)
        checksum = zlib.crc32(content.numpy().data, checksum)
    return str(checksum)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Any = None) -> None:
    """Save tensors, and beside them any JSON value and a checksum, which `read_tensors` verifies."""
    with atomic(path) as draft:
        save_tensors(draft, tensors, notes, with_checksum=True)


def save_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Any = None, with_checksum: bool = False) -> None:
    """Write to `path` itself. Only without a checksum are equal tensors sure to give equal files."""
    # safetensors refuses tensors that share storage, as views and tied weights do.
    own = {k: v.detach().to("cpu", copy=True).contiguous() for k, v in tensors.items()}
    metadata = {"memops": json.dumps(notes)} | ({"crc32": _checksum(own)} if with_checksum else {})
    path.touch()
    mode = path.stat().st_mode  # the usual one: safetensors would leave a file that only its owner can read
    try:
        safetensors.torch.save_file(own, path, metadata=metadata)
        path.chmod(mode)
    except safetensors.SafetensorError as error:
        for code in _NO_SPACE:  # safetensors gives the system's error as text alone
            if os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code), str(path)) from None
        raise OSError(f"cannot write {path}: {error}") from None


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """The tensors of a safetensors file, and the notes that `write_tensors` put there."""
    if not path.is_file():
        raise MemopsError(f"{path}: no such file. Copy or download the whole folder again.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            # Copies, since Windows can neither replace nor delete a file that is still mapped.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if "crc32" in metadata and metadata["crc32"] != _checksum(tensors):
            raise MemopsError("its checksum does not match")
        return tensors, json.loads(metadata.get("memops", "null"))
    except (safetensors.SafetensorError, ValueError, RecursionError) as error:
        raise MemopsError(f"{path}: not a whole safetensors file ({one_line(error)}). Copy it again.") from None


def load_strictly(module: nn.Module, weights: Mapping[str, Tensor], where: object) -> None:
    """Load weights that must match in every name and shape. A module on the meta device adopts them."""
    own = module.state_dict()
    faults = [f"lacks {name}" for name in own if name not in weights]
    faults += [f"has an unexpected {name}" for name in weights if name not in own]
    faults += [
        f"has {name} of shape {list(weights[name].shape)}, not {list(tensor.shape)}"
        for name, tensor in own.items()
        if name in weights and not nn.parameter.is_lazy(tensor) and weights[name].shape != tensor.shape
    ]
    if faults:
        more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
        raise MemopsError(f"{where}: {faults[0]}{more}. Use the config.json that came with these weights.")
    if any(tensor.device == torch.device("meta") for tensor in own.values()):
        # Copied, since tensors mapped from a file are aligned by chance, and that changes rounding.
        module.load_state_dict({name: weights[name].to(own[name].dtype, copy=True) for name in own}, assign=True)
    else:
        module.load_state_dict(weights)
