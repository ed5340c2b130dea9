"""Digests of the weights and other files that a result rests on."""

import functools
import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from memops.files.storage import read_json, write_json

from ..support.damaged_files import read_or_discard
from ..support.messages import log
from ..support.user_cache import user_cache
from .fingerprints import fingerprint

SAMPLING_VERSIONS = ("0.1.0", "0.2.0")
"""The versions that stored `sampled_digest`."""
CACHE_TAG = "CACHEDIR.TAG"
_MADE_BY_A_RUN = ("run.json", CACHE_TAG)
"""A folder that holds one of these is a run's output, and not its input."""
_WEIGHTS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npy", ".npz", ".onnx", ".gguf", ".h5", ".pkl")
_BLOCK_BYTES = 2**20
_REMEMBERED_BYTES = 2**24
_SLOW_BYTES = 2**30
_SAMPLES, _SAMPLE_BYTES = 256, 2**16


def _hash(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


@functools.lru_cache(maxsize=4096)
def _remembered_hash(path: Path, size: int, version: tuple[int, ...]) -> str:
    """Hash a file whole. A large one is read once for each `version` of it, and its hash kept in the user's cache."""
    if size <= _REMEMBERED_BYTES:
        return _hash(path)
    note = user_cache() / "hashes" / f"{fingerprint(str(path))}.json"
    known = read_or_discard(note, read_json) or {}
    if known.get("version") != [size, *version]:
        if size > _SLOW_BYTES:
            log.info(f"hashing {path}, once")
        known = {"version": [size, *version], "sha256": _hash(path)}
        with suppress(OSError):  # with a read-only home, every run hashes it
            write_json(note, known)
    return known["sha256"]


def _described(path: Path) -> tuple[str, str]:
    stat = path.stat()
    version = (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)
    return path.name, f"{stat.st_size} {_remembered_hash(path.resolve(), stat.st_size, version)}"


def _files(root: Path) -> Iterator[Path]:
    """Yield a folder's files, without the hidden ones and what runs have made."""
    for folder, inner, names in os.walk(root):
        if any(marker in names for marker in _MADE_BY_A_RUN):
            inner.clear()
            continue
        inner[:] = [name for name in inner if not name.startswith(".") and name != "__pycache__"]
        yield from filter(Path.is_file, (Path(folder, name) for name in names if not name.startswith(".")))


def holds_weights(path: Path) -> bool:
    """Tell whether a path is a file, or a folder with a file of weights in it."""
    return path.is_file() or any(file.suffix.lower() in _WEIGHTS for file in _files(path))


def weights_digest(source: str | Path, every_file: bool = False) -> str:
    """Hash a file, or a folder's weights and JSON. What is not on disk, such as a hub id, stands for itself."""
    root = Path(source).expanduser()
    if not root.exists():
        return str(source)
    if root.is_file():
        return fingerprint([_described(root)])
    counted = [path for path in _files(root) if every_file or path.suffix.lower() in (".json", *_WEIGHTS)]
    return fingerprint([_described(path) for path in sorted(counted)])


def _sampled(path: Path) -> tuple[str, str]:
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return path.name, f"{size} {digest.hexdigest()}"


def sampled_digest(source: str | Path, every_file: bool = False) -> str:
    """Compute the digest that versions before 0.3.0 stored, which read only samples of a file over 16 MB."""
    root = Path(source).expanduser()
    if not root.exists():
        return str(source)
    paths = [root] if root.is_file() else sorted([*root.rglob("*.json"), *root.rglob("*.safetensors")])
    return fingerprint([_sampled(path) for path in paths])
