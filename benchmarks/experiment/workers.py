"""The processes that share one run on a machine: each takes the next clip, or the next row, that is free.

They agree through files in a scratch folder. Making a folder there claims a piece of work, and a gate lets them on.
"""

import _thread
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import attrs
import cloudpickle
import torch

from memops import MemopsError, load_plugin
from memops.registry import FROM_PYTHON, registry

from ..datasets.clip import Clip
from ..planning.plan import make_plan
from ..planning.rows import PlannedRow
from ..support import progress, relay
from ..support.messages import log
from ..training import heap, stopping
from ..training.processes import Cluster
from . import out_of_memory, row_runner
from .free_memory import free_bytes
from .row_folder import RowFolder
from .run_state import Experiment

_BYTES_A_PROCESS = 3 * 2**29
"""A process that trains a small preset peaks at about two thirds of this."""
_POLL_SECONDS = 0.05
_ORDER, _ENCODE, _RUN_ROWS = "order", "encode", "run rows"
_START_WORKER = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from memops import siblings; siblings.load('benchmarks.experiment.workers').work(int(sys.argv[2]), sys.argv[3])"
)


def default_size(experiment: Experiment, unfinished: Sequence[PlannedRow]) -> int:
    """As many processes as have cores, memory and a row of their own. The controls count as one row."""
    threads = experiment.spec.run.threads
    entries = [entry for kind in registry().entries.values() for entry in kind.values()]
    # What a script or a notebook defined stays in its process, where it can be debugged.
    has_own_classes = any(entry.origin == FROM_PYTHON for entry in entries)
    if experiment.cluster.device.type != "cpu" or experiment.cluster.size > 1 or threads is None or has_own_classes:
        return 1
    with_cores = torch.get_num_threads() // threads
    with_memory = free_bytes() // _BYTES_A_PROCESS
    return max(min(with_cores, with_memory, len(unfinished) + 1), 1)


def _claimed(claim: Path) -> bool:
    """Whether this process is the first to ask."""
    try:
        claim.mkdir()
    except FileExistsError:
        return False
    return True


def _wait_until(is_ready: Callable[[], bool]) -> None:
    while not is_ready():
        time.sleep(_POLL_SECONDS)


def _fill_free_clips(experiment: Experiment, folder: Path, training: bool) -> None:
    def share(clips: Sequence[Clip], title: str) -> Iterator[Clip]:
        for number, clip in enumerate(progress.track(clips, title)):
            if _claimed(folder / f"{title} {number}"):
                yield clip

    with suppress(MemopsError):  # the main process meets every fault again, and reports them together
        experiment.fill_caches(training, share)


def _run_free_groups(experiment: Experiment, folder: Path) -> None:
    for number, rows in enumerate(row_runner.groups(experiment.plan)):
        if _claimed(folder / f"group {number}"):
            row_runner.run_group(experiment, rows)


class Workers:
    """The main process's side. Until `start` finds work for more, it works alone."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._workers: list[subprocess.Popen[bytes]] = []
        self._threads = experiment.spec.run.threads
        self._style: progress.Style = "bars"
        self._scratch = ExitStack()
        self._folder = Path()

    def start(self, unfinished: Sequence[PlannedRow]) -> None:
        """Start the workers. Each takes the next GPU, if there are any, so that more workers than GPUs share them."""
        plan = self._experiment.plan
        size = plan.request.jobs or default_size(self._experiment, unfinished)
        if size > 1 and self._experiment.cluster.size > 1:
            raise MemopsError("--jobs starts its own processes. Use it or torchrun, not both.")
        size = min(size, len(row_runner.groups(plan)))
        if size == 1 or any(row.predictor for row in plan.rows):
            return
        self._threads = self._threads or max((os.cpu_count() or 1) // size, 1)
        self._style = "bars" if len(plan.rows) == 1 else "lines"
        workers_style = "silent" if self._style == "bars" else "lines"
        self._folder = Path(self._scratch.enter_context(TemporaryDirectory()))
        request = attrs.evolve(plan.request, out=plan.out)
        with (self._folder / _ORDER).open("wb") as order:
            cloudpickle.dump(registry().loaded, order)
            cloudpickle.dump((request, plan.relatives, self._threads, workers_style), order)
        # multiprocessing would run the user's script again, and could not send it a notebook's classes.
        paths = json.dumps([str(path) for path in sys.path])
        for number in range(1, size):
            self._scratch.enter_context(relay.receiving(self._folder / f"messages {number}"))
            command = [sys.executable, "-c", _START_WORKER, paths, str(number), str(self._folder)]
            self._workers.append(subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0))

    def fill_caches(self, training: bool) -> None:
        experiment, cluster = self._experiment, self._experiment.cluster
        if self._workers:
            (self._folder / _ENCODE).touch()
            with row_runner.using_threads(self._threads):
                _fill_free_clips(experiment, self._folder, training)
        with cluster.together(), progress.shown_as("silent" if self._workers else "bars"):
            experiment.fill_caches(training, lambda clips, title: progress.track(cluster.share(clips), title))

    def run_rows(self) -> None:
        """The first group is always the main process's, which alone may draw bars."""
        first, *others = row_runner.groups(self._experiment.plan)
        with row_runner.using_threads(self._threads), progress.shown_as(self._style):
            if not self._workers:
                for rows in (first, *others):
                    row_runner.run_group(self._experiment, rows)
                return
            (self._folder / "group 0").mkdir()
            (self._folder / _RUN_ROWS).touch()
            row_runner.run_group(self._experiment, first)
            _run_free_groups(self._experiment, self._folder)
        for worker in self._at_work():
            worker.wait()
        self.stop()
        self._run_alone_what_did_not_fit()

    def _run_alone_what_did_not_fit(self) -> None:
        """A row may have lacked memory only because another shared its GPU. It goes on from what it saved."""
        out = self._experiment.out
        for rows in row_runner.groups(self._experiment.plan):
            if any(out_of_memory.stopped(RowFolder(row.folder(out))) for row in rows):
                log.info(f"{rows[0].name}: trying again, with the GPU to itself")
                with row_runner.using_threads(self._threads):
                    row_runner.run_group(self._experiment, rows)

    def _at_work(self) -> list[subprocess.Popen[bytes]]:
        """A worker that is still importing has nothing to finish or to save."""
        return [worker for number, worker in enumerate(self._workers, 1) if (self._folder / f"ready {number}").exists()]

    def stop(self) -> None:
        """Each saves its work, and exits. They are told through their pipes, since on Windows `terminate` kills."""
        at_work = self._at_work()
        try:
            for worker in at_work:
                assert worker.stdin is not None
                with suppress(OSError):  # that worker has ended
                    worker.stdin.write(b"\n")
            for worker in at_work:
                worker.wait()
        finally:
            for worker in self._workers:
                worker.kill()
                worker.communicate()
            self._workers = []
            self._scratch.close()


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


def work(number: int, scratch: str) -> None:
    """A worker process, from start to end."""
    heap.tune()
    folder = Path(scratch)
    relay.send_to(folder / f"messages {number}")
    with suppress(KeyboardInterrupt), stopping.at_once(), (folder / _ORDER).open("rb") as order:
        _follow_parent()
        for source in cloudpickle.load(order):
            with suppress(MemopsError):
                load_plugin(source)
        request, relatives, threads, style = cloudpickle.load(order)
        with row_runner.using_threads(threads):
            with progress.shown_as("silent"):
                plan = make_plan(request, relatives=relatives)
                experiment = Experiment(plan, Cluster(plan.spec.run.device, worker=number))
                _wait_until((folder / _ENCODE).exists)
                (folder / f"ready {number}").touch()
                experiment.fit_codec()
                _fill_free_clips(experiment, folder, training=True)
            _wait_until((folder / _RUN_ROWS).exists)
            with progress.shown_as(style):
                _run_free_groups(experiment, folder)
