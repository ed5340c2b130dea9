"""Score any model's predictions."""

from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from memops import MemopsError

from ..datasets import layout
from ..datasets.clip import Clip
from ..datasets.importers.poses import natural
from ..datasets.records import load_clip
from ..evaluation import views
from ..evaluation.scoring import Scorer, check_length
from ..experiment import dataset, overrides, request, results, workspace
from ..experiment.dataset import Dataset
from ..experiment.faults import Faults
from ..experiment.progress import say, track
from ..experiment.settings import Settings, resolve
from ..report import publish
from ..training.cluster import Cluster

Work = list[tuple[str, Path, Clip | str]]
"""The test, the predicted video, and its clip; or for the mirror test, only a name."""


def _find(root: Path, side: Path, perspective: str, settings: Settings, faults: Faults) -> tuple[Dataset, Work]:
    """Each test that has a folder of predictions must have them all."""
    tests: dict[str, list[Clip]] = {}
    work: Work = []
    wanted = [test for test in settings.data.tests or (*layout.TESTS, layout.MIRROR) if (side / test).is_dir()]
    for test in (test for test in layout.TESTS if test in wanted):
        if not (folders := layout.find_clips(root, perspective, test)):
            faults.append(f"{layout.side(root, perspective) / layout.split_path(test)}: has no clips")
        for folder in folders:
            with faults.caught():
                clip, path = (
                    load_clip(folder, perspective, settings.data.fov),
                    side / test / folder.name / "video.mp4",
                )
                count = settings.score.frames(len(clip) - clip.mark)
                if (found := check_length(path, clip, count)) > len(clip) - clip.mark:
                    say(f"warning: {path}: has {found} frames, and only the first {count} have a truth")
                tests.setdefault(test, []).append(clip)
                work.append((test, path, clip))
    for folder in layout.visible(side / layout.MIRROR) if layout.MIRROR in wanted else ():
        paths = sorted(folder.glob("path-*.mp4"), key=lambda path: natural(path.name))
        work += [(layout.MIRROR, path, f"{folder.name}/{path.stem}") for path in paths]
    if not work and not faults:
        raise MemopsError(f"{side}: has no predictions. Expected mem_test/CLIP/video.mp4 there.")
    return Dataset(dataset.label(root, perspective, tests.get("mem_test", [])), perspective, [], tests), work


def _score(scorer: Scorer, path: Path, clip: Clip | str) -> dict[str, Any]:
    return scorer.against_itself(path, clip) if isinstance(clip, str) else scorer.against_truth(path, clip)


def main(args: Namespace) -> int:
    request.load_plugins(args)
    settings, faults, found = resolve(args.preset or "paper", overrides.gather(args)), Faults(), []
    layout.sides(args.data)
    for perspective in [args.perspective] if args.perspective else layout.sides(args.pred):
        with faults.caught():
            found.append(_find(args.data, layout.side(args.pred, perspective), perspective, settings, faults))
    faults.check()

    cluster, out = Cluster(), args.out
    scorer = Scorer(settings, (args.cache or out / "cache") / "scores", cluster.device)
    shared = results.protocol(settings, [data for data, _ in found], trained=False)
    with ExitStack() as held:
        with cluster.together():
            if cluster.is_main:
                held.enter_context(workspace.locked(out))
                fixed = {key: value for key, value in shared.items() if key not in ("data", "data_hashes", "frames")}
                workspace.claim(out, {"command": "score", **fixed})
                scorer.warn()
        with cluster.together():
            for _, path, clip in track(cluster.share([item for _, work in found for item in work]), "scoring"):
                _score(scorer, path, clip)
                if not isinstance(clip, str):
                    scorer.motion.floor(clip)
        if not cluster.is_main:
            return 0
        rows = []
        for data, work in found:
            tests: dict[str, list[dict[str, Any]]] = {}
            for test, path, clip in work:
                tests.setdefault(test, []).append(_score(scorer, path, clip))
            if "mem_test" in tests:
                views.add_previews(out, tests["mem_test"], [path for _, path, _ in work], data, settings.score)
            name = args.name or args.pred.resolve().name
            head = {"name": name, "perspective": data.perspective, "seed": 0, "kind": "prediction"}
            rows.append(results.make_row(head, tests, results.floors(data, scorer), settings))
        shown = {data.perspective: views.describe(out, data, settings.score) for data, _ in found}
        publish.publish(out, results.assemble(shared, rows, shown, settings))
    return 0
