"""Runs rows one after another, or side by side in processes of their own. One row's failure is only its own."""

import multiprocessing
import os
import threading
import traceback
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import attrs
import torch
from threadpoolctl import threadpool_limits

from memops.errors import one_line
from memops.storage import write_text

from ..evaluation.controls import CONTROLS
from ..training import stopping
from ..training.cluster import Cluster
from . import request
from .experiment import Experiment
from .progress import say
from .rows import Row


def use_threads(count: int | None) -> None:
    if count:
        torch.set_num_threads(count)
        threadpool_limits(count, "blas")


def groups(experiment: Experiment, swapped: bool) -> list[list[Row]]:
    """Rows that must run in order share a group."""
    trained = [[row, attrs.evolve(row, swapped=True)] for row in experiment.request.rows]
    return [group[: 1 + swapped] for group in trained] + [[Row(name)] for name in CONTROLS]


def run_group(experiment: Experiment, rows: Sequence[Row]) -> None:
    """A failure leaves `error.txt` in the row's folder, and no `row.json`."""
    for row in rows:
        folder = row.folder(experiment.out)
        try:
            experiment.run(row)
            (folder / "error.txt").unlink(missing_ok=True)
        except OSError:
            raise
        except Exception as error:
            say(f"error: {row.label}, seed {row.seed}: {one_line(error)}")
            if experiment.cluster.is_main:
                (folder / "row.json").unlink(missing_ok=True)
                write_text(folder / "error.txt", f"{one_line(error)}\n\n{traceback.format_exc()}")
            if experiment.cluster.size > 1 and not experiment.cluster.in_step:
                raise  # the other processes are waiting in a collective that this one has left
            return


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _work(args: Namespace, number: int, claims: Path) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with suppress(KeyboardInterrupt), stopping.at_once():
        asked = request.read(args)
        use_threads(asked.settings.run.threads or max((os.cpu_count() or 1) // args.jobs, 1))
        experiment = Experiment(asked, Cluster(gpu=number))
        for index, rows in enumerate(groups(experiment, args.swapped)):
            try:
                (claims / str(index)).mkdir()
            except FileExistsError:
                continue
            run_group(experiment, rows)


def run_side_by_side(args: Namespace) -> None:
    """Each process takes the next group that no other has claimed, and one GPU if there are any."""
    with TemporaryDirectory() as claims:
        context = multiprocessing.get_context("spawn")
        workers = [context.Process(target=_work, args=(args, n, Path(claims))) for n in range(args.jobs)]
        try:
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
        finally:
            for worker in (running := [worker for worker in workers if worker.is_alive()]):
                worker.terminate()  # it saves, and then exits
            for worker in running:
                worker.join()
