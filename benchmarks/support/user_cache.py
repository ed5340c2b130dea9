"""The folder for what outlives a run, such as recordings and the hashes of large files."""

import os
from pathlib import Path


def user_cache() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("MEMOPS_CACHE") or caches / "memops").expanduser().absolute()
