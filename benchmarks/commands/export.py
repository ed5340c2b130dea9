"""The built-in world, written in MIND's layout."""

from pathlib import Path

import attrs

from memops import MemopsError
from memops.files.storage import DRAFTS, remove_abandoned, write_text

from ..datasets import layout
from ..datasets.records import write_clip
from ..datasets.worlds.clips import RoomWorld
from ..planning import splits
from ..planning.plan import resolved
from ..planning.request import Request
from ..support.progress import track

_NOTICE = "These clips are the built-in world of memops, in MIND's layout. They are not MIND.\n"


def export(request: Request, out: Path) -> str:
    """Every split, in the perspective asked for or in both. Returns the data's label."""
    found = resolved(attrs.evolve(request, data=RoomWorld))
    notice = out / "NOT-MIND.txt"
    if any(out.glob("*_data")) and not notice.exists():
        raise MemopsError(f"{out}: already holds other clips. Use another --out.")
    remove_abandoned(out.rglob(DRAFTS))
    write_text(notice, _NOTICE)
    for perspective in [request.perspective] if request.perspective else found.dataset.perspectives:
        spec = attrs.evolve(found.spec, perspective=perspective)
        for split in found.dataset.splits:
            folder = out / f"{perspective}_data" / layout.split_path(split)
            for clip in track(splits.read_split(found.dataset, split, spec), f"{perspective} person, {split}"):
                write_clip(folder / clip.name, clip)
    return found.dataset.label
