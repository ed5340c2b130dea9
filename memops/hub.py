"""Turn a folder or a Hugging Face id into a folder."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .errors import MemopsError, one_line


def locate(
    source: str | Path,
    subfolder: str | None = None,
    revision: str | None = None,
    files: Sequence[str] = ("*.json", "*.safetensors", "*.model"),
) -> Path:
    """The folder that holds `source`, or its `subfolder`. A hub id downloads only the `files` in it."""
    root = Path(source).expanduser()
    if not root.is_dir():
        if isinstance(source, Path) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
            raise MemopsError(f"{source}: no such folder. Give a folder, or a hub id such as owner/name.")
        from huggingface_hub import snapshot_download

        patterns = [f"{subfolder}/{name}" if subfolder else name for name in files]
        try:
            root = Path(snapshot_download(source, revision=revision, allow_patterns=patterns))
        except Exception as error:  # the hub client raises its transport's errors as well as its own
            raise MemopsError(
                f"{source}: no such folder, and Hugging Face did not supply it ({one_line(error)[:90]}). "
                "Check the name, network and login, or download it elsewhere and give the folder."
            ) from error
    folder = root / (subfolder or "")
    if not folder.is_dir():
        raise MemopsError(f"{source}: has no folder '{subfolder}'. Give the root of a whole download.")
    return folder


def load_model(cls: Any, folder: Path, **options: Any) -> Any:
    """A frozen diffusers or transformers model, from safetensors alone and with no weight left random."""
    try:
        model, found = cls.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **options)
    except Exception as error:  # the two libraries have no common error
        raise MemopsError(f"{folder}: cannot be loaded ({one_line(error)}). Download it again.") from error
    if missing := sorted(found["missing_keys"]):
        raise MemopsError(f"{folder}: lacks {missing[0]}. Check that it is the right model, and whole.")
    return model.requires_grad_(False).eval()
