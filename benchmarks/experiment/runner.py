"""A whole run: check, train, generate, score and report."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from memops import MemopsError, WorldModel
from memops.registry import registry

from ..report import publish
from ..report.results import Results
from ..training import stopping
from ..training.cluster import Cluster
from . import collecting, jobs, preflight, row_training, teaching, workspace
from .experiment import Experiment
from .plan import Plan
from .progress import say
from .row_folder import RowFolder
from .rows import Row


def _is_finished(experiment: Experiment, row: Row) -> bool:
    folder = RowFolder(row.home(experiment.out))
    accept_changes = experiment.plan.request.accept_changes
    return folder.result_file.exists() and not folder.why_stale(experiment.lineage.of(row), accept_changes)


@contextmanager
def _opened(plan: Plan) -> Iterator[Experiment]:
    """The plan's folder, locked and checked, with the caches filled. The caller's random state is left as it was."""
    cluster = Cluster(plan.spec.run.device)
    with stopping.at_once(), torch.random.fork_rng(devices=[]), torch.enable_grad(), ExitStack() as held:
        experiment = Experiment(plan, cluster)
        has_work = True
        with cluster.together():
            if cluster.is_main:
                held.enter_context(workspace.locked(plan.out))
                workspace.check_unchanged(plan.out, plan.identity, plan.spec.class_defaults())
                say(f"{plan.splits.label}, {plan.splits.perspective} person, preset {plan.spec.preset} → {plan.out}")
                has_work = any(row.memory and not _is_finished(experiment, row) for row in plan.rows)
                if has_work:
                    preflight.check(experiment)
                experiment.scorer.warn()
                workspace.claim(plan.out, plan.identity, plan.spec.class_defaults())
                if plan.teacher:
                    teaching.remember(plan.teacher, plan.out)
        experiment.fill_caches(training=all(cluster.gather(has_work)))
        yield experiment


def run(plan: Plan) -> Results:
    """Every process of a cluster returns the same results."""
    for fault in registry().faults:
        say(f"error: {fault}")
    workers = plan.request.jobs or 1
    with _opened(plan) as experiment:
        cluster, groups = experiment.cluster, jobs.groups(plan)
        if workers > 1 and cluster.size > 1:
            raise MemopsError("--jobs starts its own processes. Use it or torchrun, not both.")
        if workers > 1 and not any(row.predictor for row in plan.rows):
            jobs.side_by_side(experiment, min(workers, len(groups)))
        else:
            with jobs.using_threads(plan.spec.run.threads):
                for rows in groups:
                    jobs.run_group(experiment, rows)
        with cluster.together():
            if cluster.is_main:
                results = collecting.collect(experiment, [row for rows in groups for row in rows])
                publish.publish(plan.out, results)
        return results if cluster.is_main else Results.load(plan.out)


def train(plan: Plan) -> WorldModel:
    """Only the training of a plan's one row. A later run in the same folder goes on from it."""
    if len(plan.rows) != 1:
        raise MemopsError(" ".join(["train takes one memory and one seed. For several, use run.", *registry().faults]))
    (row,) = plan.rows
    with _opened(plan) as experiment, jobs.using_threads(plan.spec.run.threads):
        with experiment.cluster.together():
            if experiment.cluster.is_main:
                jobs.claim(experiment, row)
        row_training.train(experiment, row)
        return row_training.trained_model(experiment, row)
