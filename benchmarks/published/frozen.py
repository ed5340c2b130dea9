"""The commit that the published rows come from."""

import io
import platform
import subprocess
import zipfile
from importlib.metadata import version
from pathlib import Path

from memops import MemopsError

from .store import Draw

_SOURCE = ("memops", "backbones", "teachers", "benchmarks")


def _git(clone: Path, *arguments: str) -> bytes:
    done = subprocess.run(["git", "-C", str(clone), *arguments], capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()
        raise MemopsError(f"{clone}: this needs a clone of memops with its whole history. git says: {reason}")
    return done.stdout


def draw(clone: Path) -> Draw:
    """Freeze the clone's last commit, which must hold all of the source."""
    if _git(clone, "status", "--porcelain", "--", *_SOURCE):
        raise MemopsError("the source has changes that are not committed. Commit them, since the hash is the seed.")
    commit = _git(clone, "rev-parse", "HEAD").decode().strip()
    return Draw(commit, f"{platform.machine()} CPU, Python {platform.python_version()}, torch {version('torch')}")


def unpack(clone: Path, commit: str, folder: Path) -> None:
    """Write that commit's source into `folder`, so that later edits to the clone cannot reach a row."""
    archive = _git(clone, "archive", "--format=zip", commit, *_SOURCE)
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
