"""Two processes do what one does."""

import json
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import lean
import pytest
import torch
import warm
from helpers import BRIEF, QUICK, TINY, mind, outcome, rows, sets, weights

from benchmarks.experiment import free_memory, workers
from benchmarks.experiment.run_state import Experiment
from benchmarks.planning.plan import make_plan
from benchmarks.planning.request import Request
from benchmarks.training.processes import Cluster
from benchmarks.training.samples import Samples
from memops.files.storage import read_tensors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torchrun's CPU back end is tested on Linux")
WORDS = [
    *QUICK,
    "--steps",
    "3",
    *sets(train__muon_rate=0, train__learning_rate=1e-4, train__batch=4, backbone__layers=2),
]
WORDS += sets(train__micro_batch=1, train__save_every=0, train__recompute="true", monitor__clips=1, monitor__times=2)
WATCHED = """
import json, os, pathlib, shutil, sys
import lean, torch
from benchmarks.mind.cli import main
from benchmarks.training import snapshot
from benchmarks.training.processes import Cluster

out, save, unsharded, gathered = pathlib.Path(sys.argv[-1]), snapshot.save, Cluster.unsharded, []

def counted(self, tensors):
    kept = unsharded(self, tensors)
    gathered.append(len(kept))
    return kept

def watched(path, learner, optimisers, notes, cluster):
    save(path, learner, optimisers, notes, cluster)
    held = sum((p.to_local() if hasattr(p, "to_local") else p).numel() for p in learner.parameters())
    share = held / sum(p.numel() for p in learner.parameters())
    seen = [os.getpid(), torch.distributed.get_world_size(), share, sum(gathered) > 0]
    (out / f"rank-{cluster.rank}.json").write_text(json.dumps(seen))
    if notes["step"] == 2 and cluster.is_main:
        shutil.copy(path, out / "step-2")

snapshot.save, Cluster.unsharded = watched, counted
with lean.without_extras(), lean.without_waste():
    sys.exit(main())
"""
TELLING = """
import pathlib, memops

class Telling(memops.MemoryOperator):
    reads = 0

    def read(self, state, target, embed, generator):
        self.reads += 1
        if self.reads == 2:
            pathlib.Path(__file__).with_name("told").touch()
        return self.select(state, [-1], embed)

@memops.hookimpl
def memops_operators():
    return {"telling": Telling}
"""


def torchrun(script, *words):
    """Its two processes are forks, so that they too start warm."""
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    env = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    warm.run(*launch, "--start-method", "fork", "--run-path", script, *words, env=env)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    assert mind(*WORDS, "--out", out) == 0
    return out


@pytest.mark.parametrize(("parallel", "share"), [("ddp", 1), ("fsdp", 0.5)])
def test_two_processes_match_one_and_resume_on_one(alone, parallel, share, tmp_path, monkeypatch):
    (script := tmp_path / "watched.py").write_text(WATCHED)
    two, one = tmp_path / "two", tmp_path / "one"
    torchrun(script, *WORDS, *sets(train__parallel=parallel), "--out", two)
    pids, sizes, shares, gathers = zip(*(json.loads(path.read_text()) for path in sorted(two.glob("rank-*.json"))))
    assert gathers == (True, False)
    assert len(set(pids)) == 2 and sizes == (2, 2) and shares == pytest.approx((share, share), abs=0.02)
    torch.testing.assert_close(weights(two), weights(alone), atol=1e-5, rtol=0)
    validated = [[point["psnr"] for point in rows(out)["gim"]["validation"]] for out in (two, alone)]
    assert len(validated[0]) == 2 and validated[0] == pytest.approx(validated[1], abs=0.01)

    (one / "rows/gim/seed-0").mkdir(parents=True)
    shutil.copy(two / "step-2", one / "rows/gim/seed-0/snapshot.safetensors")
    steps, batch = set(), Samples.batch
    monkeypatch.setattr(Samples, "batch", lambda self, step, *rest: steps.add(step) or batch(self, step, *rest))
    assert mind(*WORDS, "--out", one) == 0 and steps == {2}
    torch.testing.assert_close(weights(one), weights(alone), atol=1e-5, rtol=0)


def test_rollouts_are_the_same_on_two_processes(alone, tmp_path):
    words = ["--checkpoint", alone / "rows/gim/seed-0/checkpoint", *BRIEF, "--steps", "0"]
    torchrun(lean.__file__, *words, "--out", tmp_path)
    assert outcome(tmp_path)["videos"] == outcome(alone)["videos"]


@pytest.mark.usefixtures("with_previews", "with_controls")
def test_a_workers_rows_equal_rows_in_turn_and_its_messages_reach_our_logger(tmp_path, monkeypatch, caplog):
    """The parent waits until the worker has taken a row of its own."""
    words, take = [*WORDS, "--memory", "gim,recent"], workers._run_free_groups

    def after_the_worker(experiment, claims):
        while not (claims / "group 1").exists():
            time.sleep(0.05)
        take(experiment, claims)

    assert mind(*words, "--out", tmp_path / "in turn") == 0
    monkeypatch.setattr(workers, "_run_free_groups", after_the_worker)
    caplog.clear()
    assert mind(*words, "--jobs", 2, "--out", tmp_path / "side by side") == 0
    assert outcome(tmp_path / "side by side") == outcome(tmp_path / "in turn")
    assert "recent, seed 0: training: 3/3" in caplog.text


@pytest.mark.parametrize(
    ("cores", "gigabytes", "rows", "size"), [(8, 64, 12, 8), (8, 5, 12, 3), (8, 64, 1, 2), (8, 64, 0, 1), (1, 64, 9, 1)]
)
def test_by_default_there_is_a_process_for_each_core_that_has_memory_and_a_row(
    cores, gigabytes, rows, size, tmp_path, monkeypatch
):
    plan = make_plan(Request(out=tmp_path, settings=TINY))
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    monkeypatch.setattr(workers, "free_bytes", lambda: gigabytes * 10**9)
    assert workers.default_size(Experiment(plan, Cluster("cpu")), plan.rows * rows) == size


@pytest.mark.parametrize(
    ("membership", "limits", "free"),
    [
        ("0::/", {"memory.max": "2000"}, 2000),
        ("0::/slurm/job_7/step_0", {"slurm/job_7/memory.max": "3000", "slurm/job_7/step_0/memory.max": "max"}, 3000),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": "4000"}, 4000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, 9000),
        (None, {}, 9000),
    ],
    ids=["container", "slurm", "older container", "no limit", "no control groups"],
)
def test_free_memory_is_at_most_the_limit_of_a_container_or_a_job(membership, limits, free, tmp_path, monkeypatch):
    monkeypatch.setattr(free_memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    if membership:
        (tmp_path / "cgroup").write_text(membership + "\n")
    for name, limit in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(limit + "\n")
    assert free_memory.free_bytes(tmp_path / "cgroup", tmp_path) == free


def test_a_worker_saves_when_stopped_even_where_terminate_kills_as_on_windows(tmp_path, monkeypatch):
    """The worker's memory says when its second step has begun, and the parent is then interrupted."""
    (plugin := tmp_path / "telling.py").write_text(TELLING)
    told = tmp_path / "told"

    def interrupted(*_):
        deadline = time.monotonic() + 300
        while not told.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        raise KeyboardInterrupt

    monkeypatch.setattr(workers.row_runner, "run_group", interrupted)
    monkeypatch.setattr(subprocess.Popen, "terminate", subprocess.Popen.kill)
    words = ["--plugin", plugin, "--memory", "recent,telling", *QUICK, "--steps", 10**5, *sets(train__save_every=600)]
    assert mind(*words, "--jobs", 2, "--out", tmp_path / "out") == 130
    assert read_tensors(tmp_path / "out/rows/telling/seed-0/snapshot.safetensors")[1]["step"] >= 2


def test_a_process_that_fails_says_so_before_it_waits_for_the_others(monkeypatch, capsys):
    cluster, said_by_then = Cluster("cpu"), []
    cluster.rank, cluster.size = 1, 2
    monkeypatch.setattr(cluster, "gather", lambda _: said_by_then.append(capsys.readouterr().err))
    with pytest.raises(OSError, match="no such clip"), cluster.together():
        raise OSError("no such clip")
    assert len(said_by_then) == 1 and "process 1" in said_by_then[0] and "no such clip" in said_by_then[0]
