"""Write the built-in world in MIND's layout."""

from argparse import Namespace

from memops import MemopsError
from memops.storage import write_text

from ..datasets import layout
from ..datasets.records import write_clip
from ..datasets.worlds import clips as world
from ..experiment import overrides
from ..experiment.progress import track
from ..experiment.settings import resolve

_NOTICE = "These clips are the built-in world of memops, in MIND's layout. They are not MIND.\n"


def main(args: Namespace) -> int:
    settings, notice = resolve(args.preset or "cpu", overrides.gather(args)), args.out / "NOT-MIND.txt"
    if any(args.out.glob("*_data")) and not notice.exists():
        raise MemopsError(f"{args.out}: already holds other clips. Use another --out.")
    write_text(notice, _NOTICE)
    for perspective in [args.perspective] if args.perspective else layout.PERSPECTIVES:
        for split in ("train", *layout.TESTS):
            folder = args.out / f"{perspective}_data" / layout.split_path(split)
            clips = world.make_clips(settings.world, perspective, split, settings.model.size)
            for clip in track(clips, f"{perspective} person, {split}"):
                write_clip(folder / clip.name, clip)
    print(f"{args.out}: the {world.LABEL}")
    return 0
