"""Pretrained models: their folders, by path or Hugging Face id, and the classes that load them."""

import errno
import importlib
import importlib.metadata
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packaging.version import Version

from ..errors import MemopsError, one_line, suggest

STARTER = "starter:"
_STARTERS = Path(__file__).parents[1] / "starters"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DTYPE_RENAMED = Version("4.56")
"""From here on, transformers warns about `torch_dtype` and reads `dtype`."""


class MissingSubfolder(MemopsError):
    """The folder or hub id exists, and lacks the subfolder that was asked for."""


def locate(
    source: str | Path,
    subfolder: str | None = None,
    revision: str | None = None,
    files: Sequence[str] = ("*.json", "*.safetensors", "*.model"),
) -> Path:
    """Find the folder that holds `source`, or its `subfolder`. A hub id downloads only the `files` in it.

    A name such as "starter:causal" is a model that ships with the package.
    """
    is_starter = isinstance(source, str) and source.startswith(STARTER)
    root = _starter(str(source).removeprefix(STARTER)) if is_starter else Path(source).expanduser()
    if not root.is_dir():
        if isinstance(source, Path) or not _HUB_ID.fullmatch(source):
            raise MemopsError(f"{source}: no such folder. Give a folder, or a hub id such as owner/name.")
        patterns = [f"{subfolder}/{name}" if subfolder else name for name in files]
        root = _download(source, revision, patterns)
    if subfolder and not (root / subfolder).is_dir():
        raise MissingSubfolder(f"{source}: has no folder '{subfolder}'. Give the root of a whole download.")
    return root / (subfolder or "")


def _starter(name: str) -> Path:
    known = sorted(path.parent.name for path in _STARTERS.glob("*/config.json"))
    if name not in known:
        raise MemopsError(f"there is no starter '{name}'. {suggest(name, known)}")
    return _STARTERS / name


def is_id(text: str) -> bool:
    """Tell whether text has the form of a hub id, and names nothing on disk."""
    return bool(_HUB_ID.fullmatch(text)) and not os.path.exists(text)  # noqa: PTH110


def revision_of(source: str) -> str | None:
    """Return the commit that loading a hub id would use: the hub's newest or, offline, the one downloaded last.

    Text that names no downloaded model gives None, and is never sent anywhere.
    """
    from huggingface_hub import constants, model_info

    downloaded = Path(constants.HF_HUB_CACHE, f"models--{source.replace('/', '--')}", "refs", "main")
    if not downloaded.is_file():
        return None
    try:
        return model_info(source, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
    except Exception:  # the hub client raises its transport's errors as well as its own
        return downloaded.read_text(encoding="utf-8").strip()


def _download(hub_id: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub client raises its transport's errors as well as its own
        raise MemopsError(f"{hub_id}: {_why_not_downloaded(hub_id, revision, error)}") from error


def _why_not_downloaded(hub_id: str, revision: str | None, error: Exception) -> str:
    """The cause and the remedy. The client's own messages open with a request id, and end with the cause."""
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return (
            f"is a gated model. Accept its terms at https://huggingface.co/{hub_id}, "
            "and set HF_TOKEN to a token of that account."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return "no such folder, nor such a model on Hugging Face. Check the name; for a private model, set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"has no revision '{revision}'. Give a branch, tag or commit of that model."
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return f"the disk that holds {constants.HF_HUB_CACHE} is full. Free some of it, or set HF_HOME to another."
    return (
        f"no such folder, and Hugging Face did not supply it ({one_line(error)}). "
        "Check the name, network and login, or download it elsewhere and give the folder."
    )


def library_class(library: str, name: str, since: str) -> Any:
    """A class that `library` has from version `since`. A host project may have pinned an older one."""
    installed = importlib.metadata.version(library)  # an old library may not even import beside newer ones
    if Version(installed).release < Version(since).release:
        raise MemopsError(
            f"{name} needs {library} {since} or newer, and {installed} is installed. "
            f"Run pip install '{library}>={since}'. The memories themselves work without it."
        )
    return getattr(importlib.import_module(library), name)


def load_model(cls: Any, folder: Path, **options: Any) -> Any:
    """A frozen diffusers or transformers model, from safetensors alone and with no weight left random."""
    if "dtype" in options and not _reads_dtype(cls):
        options["torch_dtype"] = options.pop("dtype")
    try:
        model, found = cls.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **options)
    except Exception as error:  # the two libraries have no common error
        raise MemopsError(f"{folder}: cannot be loaded ({one_line(error)}). Download it again.") from error
    if missing := sorted(found["missing_keys"]):
        raise MemopsError(f"{folder}: lacks {missing[0]}. Check that it is the right model, and whole.")
    return model.requires_grad_(False).eval()


def _reads_dtype(cls: Any) -> bool:
    """Every diffusers reads `torch_dtype`, and the older ones ignore `dtype` without a word."""
    library = importlib.import_module(cls.__module__.partition(".")[0])
    return library.__name__ == "transformers" and Version(library.__version__) >= _DTYPE_RENAMED
