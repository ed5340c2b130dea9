"""A whole run: check, train, generate, score and report."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from memops import MemopsError, WorldModel
from memops.registry import registry

from ..planning import teacher_choice, workspace
from ..planning.plan import Plan
from ..report import publish
from ..report.results import Results, check_baseline
from ..support.messages import log
from ..training import stopping
from ..training.processes import Cluster
from . import preflight, row_runner, row_training, run_results
from .row_folder import RowFolder
from .run_state import Experiment
from .workers import Workers


def _check_and_claim(experiment: Experiment, has_work: bool) -> None:
    plan = experiment.plan
    log.info(f"{plan.splits.label}, {plan.splits.perspective} person, preset {plan.spec.preset} → {plan.out}")
    if plan.request.baseline is not None:
        earlier = [RowFolder(home).result() for home in plan.out.glob("rows/*/seed-*")]
        planned = [row.label for rows in row_runner.groups(plan) for row in rows]
        check_baseline(plan.request.baseline, [*planned, *(row.name for row in earlier if row)])
    if has_work:
        preflight.check(experiment)
    experiment.scorer.warn()
    workspace.claim(plan.out, plan.identity)
    workspace.open_cache(plan.cache)
    if plan.teacher:
        teacher_choice.remember(plan.teacher, plan.out)


@contextmanager
def _opened(plan: Plan) -> Iterator[tuple[Experiment, Workers]]:
    """The plan's folder, locked and checked, with the caches filled. The caller's random state is left as it was."""
    cluster = Cluster(plan.spec.run.device)
    with stopping.at_once(), torch.random.fork_rng(devices=[]), torch.enable_grad(), ExitStack() as held:
        experiment = Experiment(plan, cluster)
        workers = Workers(experiment)
        has_work = True
        with cluster.together():
            if cluster.is_main:
                held.enter_context(workspace.locked(plan.out))
                workspace.check_unchanged(plan.out, plan.identity)
                experiment.lineage.equivalents.save(plan.out)
                unfinished = [row for row in plan.rows if not row_runner.is_finished(experiment, row)]
                has_work = any(row.reads_latents for row in unfinished)
                held.callback(workers.stop)
                workers.start(unfinished)  # now, so that they import while this process checks
                _check_and_claim(experiment, has_work)
        experiment.fit_codec()
        workers.fill_caches(training=all(cluster.gather(has_work)))
        yield experiment, workers


def run(plan: Plan) -> Results:
    """Every process of a cluster returns the same results."""
    for fault in registry().faults:
        log.error(f"{fault}")
    with _opened(plan) as (experiment, workers):
        cluster = experiment.cluster
        workers.run_rows()
        with cluster.together():
            if cluster.is_main:
                results = run_results.collect(experiment, [row for rows in row_runner.groups(plan) for row in rows])
                results.baseline = plan.request.baseline
                publish.publish(plan.out, results)
        return results if cluster.is_main else Results.load(plan.out)


def train(plan: Plan) -> WorldModel:
    """Only the training of a plan's one row. A later run in the same folder goes on from it."""
    if len(plan.rows) != 1 or plan.rows[0].memory is None:
        raise MemopsError(" ".join(["train takes one memory and one seed. For several, use run.", *registry().faults]))
    (row,) = plan.rows
    with _opened(plan) as (experiment, workers), row_runner.using_threads(plan.spec.run.threads):
        workers.stop()
        with experiment.cluster.together():
            if experiment.cluster.is_main:
                row_runner.claim(experiment, row)
        row_training.train(experiment, row)
        return row_training.trained_model(experiment, row, RowFolder(row.home(plan.out)))
