"""Where the public causal Wans are, and how each is sampled, which their files do not say."""

from pathlib import Path
from typing import Any

import attrs

from ..errors import MemopsError
from ..files import hub

SUFFIXES = (".pt", ".pth")


@attrs.frozen
class Published:
    """A `file` of a repository on the hub, the `entry` that its authors load, and the `lora` that they add."""

    hub_id: str
    file: str
    entry: str
    settings: dict[str, Any] = attrs.field(factory=dict)
    """Where its `CausalConfig` differs from Self-Forcing's."""
    lora: str | None = None


_CAUSAL_FORCING = "zhuhz22/Causal-Forcing"
_FRAMEWISE = {"block": 1, "budget": 20}
PUBLISHED = (
    Published("gdhe17/Self-Forcing", "checkpoints/self_forcing_dmd.pt", "generator_ema"),
    Published(
        "Efficient-Large-Model/LongLive-1.3B",
        "models/longlive_base.pt",
        "generator",
        {"budget": 9, "policy": "sink"},
        lora="models/lora.pt",
    ),
    Published(_CAUSAL_FORCING, "chunkwise/causal_forcing.pt", "generator"),
    Published(_CAUSAL_FORCING, "framewise/causal_forcing.pt", "generator_ema", _FRAMEWISE),
    *(
        Published(
            _CAUSAL_FORCING,
            f"causal-forcing++/framewise-{steps}step.pt",
            "generator_ema",
            _FRAMEWISE | {"sampler": {"steps": steps, "first_steps": 4}},
        )
        for steps in (1, 2)
    ),
)
"""A repository's first file is the one that its id alone stands for."""


def _in_repository(source: str | Path) -> Published | None:
    """Find the model that a hub id stands for, or a folder that is a download of one."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return next((known for known in PUBLISHED if (folder / known.file).is_file()), None)
    return next((known for known in PUBLISHED if known.hub_id.lower() == str(source).lower()), None)


def is_published(source: object) -> bool:
    """Tell whether a checkpoint's name is that of a public causal Wan, without reading or downloading it."""
    if not isinstance(source, str | Path):
        return False
    is_file = Path(source).suffix.lower() in SUFFIXES and not Path(source).expanduser().is_dir()
    return is_file or _in_repository(source) is not None


def locate_file(source: str | Path, revision: str | None = None) -> Path:
    """Find a file by its path, or download it by a name such as owner/repository/folder/file.pt."""
    path = Path(source).expanduser()
    parts = Path(source).parts
    is_local = isinstance(source, Path) or len(parts) < 3 or path.is_absolute() or Path(parts[0]).exists()
    if not is_local:
        file = "/".join(parts[2:])
        path = hub.locate("/".join(parts[:2]), None, revision, [file]) / file
    if not path.is_file():
        raise MemopsError(f"{source}: no such file")
    return path


def locate(source: str | Path, revision: str | None = None) -> tuple[Path, Path | None]:
    """Find a generator's file. A whole repository also gives its LoRA, if it has one."""
    known = _in_repository(source)
    if known is None:
        return locate_file(source, revision), None
    files = [known.file, *filter(None, [known.lora])]
    folder = hub.locate(source, None, revision, files)
    return folder / known.file, folder / known.lora if known.lora else None


def recognise(path: Path, entry: str | None = None) -> Published | None:
    """Tell a file by its folder and name or, where it was moved, by its name and the `entry` that it holds."""
    namesakes = [known for known in PUBLISHED if Path(known.file).name == path.name]
    in_place = [known for known in namesakes if Path(known.file).parent.name == path.absolute().parent.name]
    by_entry = [known for known in namesakes if len(namesakes) == 1 or known.entry == entry]
    return next(iter(in_place + by_entry), None)
