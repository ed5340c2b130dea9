"""A run's checks, without the run."""

from pathlib import Path
from tempfile import TemporaryDirectory

import attrs

from memops import MemopsError
from memops.config import Choice
from memops.files.storage import write_text
from memops.kv.checking import check_policy
from memops.registry import registry

from ..datasets.base import TRAIN
from ..experiment import preflight
from ..experiment.run_state import Experiment
from ..planning import workspace
from ..planning.plan import Plan, make_plan
from ..planning.request import Request
from ..report import charts
from ..support.faults import Faults
from ..support.progress import track
from ..training.processes import Cluster
from . import gpu_estimate, vary


def _draw_paths(plan: Plan) -> None:
    """Of the test clips, and of the training clips that are files: a data set may make hundreds."""
    splits = plan.splits
    for split, clips in {TRAIN: [clip for clip in splits.train if clip.folder], **splits.tests}.items():
        for clip in track(clips, f"drawing the paths of {split}"):
            drawing = charts.path_map(clip.name, clip.ground_path().tolist(), clip.mark)
            write_text(plan.out / "paths" / splits.perspective / split / f"{clip.name}.svg", drawing)


def _check_policy(policy: Choice, budget: int) -> None:
    """Try a user's policy against the contract. The built-in ones have tests."""
    if registry().entries["policy"][policy.name].origin != "built-in":
        try:
            check_policy(policy.name, budget=budget, **policy.config)
        except AssertionError as error:
            raise MemopsError(str(error)) from None


def _check(plan: Plan) -> None:
    faults = Faults(registry().faults)
    _draw_paths(plan)
    with faults.caught():
        workspace.check_unchanged(plan.out, plan.identity)
    for policy in {row.name: row.policy for row in plan.rows if row.policy}.values():
        with faults.caught():
            _check_policy(policy, plan.spec.model.memory_frames)
    with faults.caught(), TemporaryDirectory() as scratch:
        cache = plan.cache if plan.cache.exists() else Path(scratch)
        offline = attrs.evolve(plan.spec, score=attrs.evolve(plan.spec.score, download=False))
        experiment = Experiment(attrs.evolve(plan, spec=offline, cache=cache), Cluster(plan.spec.run.device))
        config = preflight.check(experiment, every_clip=True, download=False)
        experiment.scorer.warn(downloads_later=plan.spec.score.download)
        if any(row.memory for row in plan.rows):
            gpu_estimate.report(experiment, config)
    faults.check()


def check(request: Request) -> list[Plan]:
    """Check data, settings, weights and disk space, and draw each clip's path. Returns the plans that passed."""
    plans = [make_plan(request)] if request.vary is None else vary.plans(request)[2]
    for plan in plans:
        _check(plan)
    return plans
