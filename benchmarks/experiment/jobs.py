"""Runs rows one after another, or side by side in processes of their own. One row's failure is only its own."""

import _thread
import errno
import json
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import attrs
import cloudpickle
import torch
from threadpoolctl import threadpool_limits

from memops import MemopsError, load_plugin
from memops.errors import one_line
from memops.isolation import isolated
from memops.registry import registry
from memops.storage import write_text

from ..evaluation.controls import CONTROLS
from ..training import stopping
from ..training.cluster import Cluster
from . import progress, row_results, row_training
from .experiment import Experiment
from .plan import Plan, make_plan
from .progress import say, track
from .row_folder import RowFolder
from .row_rollouts import Rollouts
from .rows import Row

_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT)
_START_WORKER = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from memops import siblings; siblings.load('benchmarks.experiment.jobs').work(int(sys.argv[2]), sys.argv[3])"
)


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        with threadpool_limits(count, "blas"):
            yield
    finally:
        torch.set_num_threads(before)


def groups(plan: Plan) -> list[list[Row]]:
    """Rows that must run in order share a group."""
    trained = []
    for row in plan.rows:
        has_twin = plan.request.swapped and row.memory is not None
        trained.append([row, attrs.evolve(row, swapped=True)] if has_twin else [row])
    return trained + [[Row(name)] for name in CONTROLS]


def claim(experiment: Experiment, row: Row) -> None:
    """Make the row's folder one whose work it can go on with."""
    accept_changes = experiment.plan.request.accept_changes
    RowFolder(row.home(experiment.out)).claim(row.label, experiment.lineage.of(row), accept_changes)


def _run_row(experiment: Experiment, row: Row) -> None:
    cluster = experiment.cluster
    if not row.swapped:
        with cluster.together():
            if cluster.is_main:
                claim(experiment, row)
        if row.memory is not None:
            row_training.train(experiment, row)
    rollouts = Rollouts(experiment, row)
    work = [(test, clip) for test, clips in experiment.splits.tests.items() for clip in clips]
    with cluster.together():
        for test, clip in track(cluster.share(work), f"{row.label}: generating and scoring"):
            row_results.score(experiment, test, clip, rollouts.video(test, clip))
    with cluster.together():
        if cluster.is_main:
            entry = row_results.with_scores(experiment, row_results.describe(experiment, row))
            RowFolder(row.folder(experiment.out)).save_result(entry)


def run_group(experiment: Experiment, rows: Sequence[Row]) -> None:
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
            say(f"error: {row.label}, seed {row.seed}: {one_line(error)}")
            if cluster.is_main:
                folder.result_file.unlink(missing_ok=True)
                write_text(folder.error, f"{one_line(error)}\n\n{traceback.format_exc()}")
            if cluster.size > 1 and not cluster.in_step:
                raise  # the other processes are waiting in a collective that this one has left
            return


def _take_groups(experiment: Experiment, claims: Path) -> None:
    """Run each group that no other process has claimed."""
    for number, rows in enumerate(groups(experiment.plan)):
        try:
            (claims / str(number)).mkdir()
        except FileExistsError:
            continue
        run_group(experiment, rows)


def _follow_parent() -> None:
    """A byte on standard input stops this process as Ctrl-C would. The pipe's end, the parent's death, kills it."""
    pipe = os.dup(0)
    with Path(os.devnull).open("rb") as nothing:  # a program that this one starts must not take that byte
        os.dup2(nothing.fileno(), 0)

    def listen() -> None:
        while os.read(pipe, 1):
            _thread.interrupt_main()
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()


def work(number: int, folder: str) -> None:
    """A worker process. `folder` has the claims, and the order that `side_by_side` wrote."""
    with (
        suppress(KeyboardInterrupt),
        stopping.at_once(),
        progress.as_lines(),
        Path(folder, "order").open("rb") as order,
    ):
        _follow_parent()
        for source in cloudpickle.load(order):
            with suppress(MemopsError):
                load_plugin(source)
        request, relatives, threads = cloudpickle.load(order)
        plan = attrs.evolve(make_plan(request), relatives=relatives)
        with using_threads(threads):
            experiment = Experiment(plan, Cluster(plan.spec.run.device, worker=number))
            experiment.fit_codec()
            _take_groups(experiment, Path(folder))


def _start_worker(number: int, folder: str) -> subprocess.Popen[bytes]:
    # multiprocessing would run the user's script again, and could not send it a notebook's classes.
    paths = json.dumps([str(path) for path in sys.path])
    command = [sys.executable, "-c", _START_WORKER, paths, str(number), folder]
    return subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)


def _stop(workers: Sequence[subprocess.Popen[bytes]]) -> None:
    """Each saves its work, and exits. They are told through their pipes, since on Windows `terminate` kills."""
    pipes = [worker.stdin for worker in workers if worker.stdin is not None]
    for pipe in pipes:
        with suppress(OSError):  # that worker has ended
            pipe.write(b"\n")
    try:
        for worker in workers:
            worker.wait()
    finally:
        for pipe in pipes:
            pipe.close()


def side_by_side(experiment: Experiment, count: int) -> None:
    """This process and `count` - 1 others each take the next free group, and one GPU if there are any."""
    plan = experiment.plan
    threads = plan.spec.run.threads or max((os.cpu_count() or 1) // count, 1)
    with TemporaryDirectory() as folder, ExitStack() as running:
        with Path(folder, "order").open("wb") as order:
            cloudpickle.dump(registry().loaded, order)
            cloudpickle.dump((attrs.evolve(plan.request, out=plan.out), plan.relatives, threads), order)
        workers: list[subprocess.Popen[bytes]] = []
        running.callback(_stop, workers)
        workers.extend(_start_worker(number, folder) for number in range(1, count))
        with using_threads(threads), progress.as_lines():
            _take_groups(experiment, Path(folder))
        for worker in workers:
            worker.wait()
