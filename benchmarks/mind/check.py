"""Check data, settings, weights and disk space, and plot each clip's path."""

from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import attrs

from memops.registry import registry
from memops.storage import write_text

from ..experiment import preflight, request, workspace
from ..experiment.experiment import Experiment
from ..experiment.faults import Faults
from ..report import charts
from ..training.cluster import Cluster


def main(args: Namespace) -> int:
    asked, faults = request.read(args), Faults(registry().faults)
    data = asked.data
    for split, clips in {"train": data.train if args.data else [], **data.tests}.items():
        for clip in clips:
            drawing = charts.path_map(clip.name, clip.ground_path().tolist(), clip.mark)
            write_text(asked.out / "paths" / data.perspective / split / f"{clip.name}.svg", drawing)
    with faults.caught():
        workspace.check_unchanged(asked.out, asked.identity)
    with faults.caught(), TemporaryDirectory() as scratch:
        cache = asked.cache if asked.cache.exists() else Path(scratch)
        preflight.check(Experiment(attrs.evolve(asked, cache=cache), Cluster()), every_clip=True)
    faults.check()
    print(f"{len(data.clips)} clips checked, with no errors. Their paths are drawn in {asked.out / 'paths'}")
    return 0
