"""Runs a row: train, generate and score. One row's failure is only its own."""

import errno
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import attrs
import torch
from threadpoolctl import threadpool_limits

from memops.errors import one_line
from memops.files.storage import write_text
from memops.guards.isolation import isolated

from ..evaluation import stage
from ..evaluation.controls import CONTROLS
from ..planning.plan import Plan
from ..planning.rows import PlannedRow
from ..support.messages import log
from ..support.progress import bar
from . import out_of_memory, row_results, row_training, staleness
from .row_folder import RowFolder
from .run_state import Experiment

_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        with threadpool_limits(count, "blas"):
            yield
    finally:
        torch.set_num_threads(before)


def groups(plan: Plan) -> list[list[PlannedRow]]:
    """Rows that must run in order share a group."""
    trained = []
    for row in plan.rows:
        has_twin = plan.request.swapped and row.reads_latents
        trained.append([row, attrs.evolve(row, swapped=True)] if has_twin else [row])
    controls = [name for name, control in CONTROLS.items() if plan.dataset.has_truth or control.one_image]
    return trained + [[PlannedRow(name)] for name in controls]


def claim(experiment: Experiment, row: PlannedRow) -> None:
    """Make the row's folder one whose work it can go on with."""
    staleness.claim(experiment, RowFolder(row.home(experiment.out)), row.label, experiment.provenance(row))


def is_finished(experiment: Experiment, row: PlannedRow) -> bool:
    if not RowFolder(row.folder(experiment.out)).result_file.exists():
        return False
    return not staleness.changes_since(experiment, RowFolder(row.home(experiment.out)), experiment.provenance(row))


def _generate_and_score(experiment: Experiment, row: PlannedRow) -> None:
    """Make and score this process's share of the videos."""
    maker = experiment.video_maker(row)
    batches = experiment.cluster.share(stage.batches(maker))
    with bar(f"{row.label}: generating and scoring", sum(len(clips) for _, clips in batches)) as report:
        for done, (test, clip, predicted) in enumerate(stage.generate(maker, batches), 1):
            row_results.score(experiment, test, clip, predicted)
            report(done)


def _run_row(experiment: Experiment, row: PlannedRow) -> None:
    cluster = experiment.cluster
    if not row.swapped:
        with cluster.together():
            if cluster.is_main:
                claim(experiment, row)
        if row.memory is not None:
            with out_of_memory.explained("training", out_of_memory.in_training(experiment.spec)):
                row_training.train(experiment, row)
    remedies = out_of_memory.in_generation(experiment.spec) if row.reads_latents else []
    with cluster.together(), out_of_memory.explained("generating and scoring", remedies):
        _generate_and_score(experiment, row)
    with cluster.together():
        if cluster.is_main:
            entry = row_results.with_scores(experiment, row_results.describe(experiment, row))
            RowFolder(row.folder(experiment.out)).save_result(entry)


def run_group(experiment: Experiment, rows: Sequence[PlannedRow]) -> None:
    """A failure leaves `error.txt` in the row's folder, and no `row.json`."""
    cluster = experiment.cluster
    for row in rows:
        folder = RowFolder(row.folder(experiment.out))
        cluster.release()  # the teacher, or the row before, which may have failed for want of memory
        try:
            with isolated():
                _run_row(experiment, row)
            folder.error.unlink(missing_ok=True)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _DISK_IS_FULL:
                raise
            log.error(f"{row.label}, seed {row.seed}: {one_line(error)}")
            if cluster.is_main:
                folder.result_file.unlink(missing_ok=True)
                write_text(folder.error, f"{one_line(error)}\n\n{traceback.format_exc()}")
            if cluster.size > 1 and not cluster.in_step:
                raise  # the other processes are waiting in a collective that this one has left
            return
