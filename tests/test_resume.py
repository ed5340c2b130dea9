"""No work is lost, and an interrupted run ends as one left alone does."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import COMMAND, ENV, QUICK, ROOT, SHORT, errors, mind, outcome, results, rows, sets, small_model

from benchmarks.planning import workspace
from memops import MemopsError, Rollout, WorldModel
from memops.learner import Learner
from memops.storage import read_tensors

pytestmark = pytest.mark.usefixtures("without_charts")
KILLS = int(os.environ.get("MEMOPS_KILLS", 4))
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def start(words, out):
    return subprocess.Popen([*COMMAND, *words, "--out", out], cwd=ROOT, env=ENV, stdout=subprocess.DEVNULL)


def wait_until(ready, process):
    while not ready():
        assert process.poll() is None, "the run ended before it could be stopped"
        time.sleep(0.005)


@posix
def test_sigkill_at_random_moments_in_every_stage(tmp_path):
    """Set MEMOPS_KILLS=20 for the long version."""
    size = sets(world__train_clips=4 * KILLS, world__test_clips=KILLS, world__context=20, world__future=8)
    words = ["--steps", str(5 * KILLS), "--metrics", "psnr,ssim,rpe", *size, *sets(train__save_every=0)]
    assert mind(*words, "--out", tmp_path / "alone") == 0
    out, rng = tmp_path / "killed", random.Random(0)

    def files(pattern):
        return {(path, path.exists() and path.stat().st_ino) for path in out.glob(pattern)}

    stages = ["cache/*/*.npy", "rows/gim/*/snapshot.*", "rows/gim/*/1st_data/*/*/video.mp4", "rows/[fmn]*/**/*.mp4"]
    for kill in range(KILLS):
        pattern = stages[kill * len(stages) // KILLS]
        before, process = files(pattern), start(words, out)
        wait_until(lambda: files(pattern) - before, process)  # noqa: B023
        time.sleep(rng.uniform(0, 0.05))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert mind(*words, "--out", out) == 0
    assert outcome(out) == outcome(tmp_path / "alone") and not list(out.glob("rows/**/.draft-*"))


@posix
@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_and_exits(kind, tmp_path, monkeypatch):
    calls, forward = [], Learner.forward

    def interrupted(self, batch):
        calls.append(batch)
        if len(calls) == 3:
            os.kill(os.getpid(), kind)
        return forward(self, batch)

    monkeypatch.setattr(Learner, "forward", interrupted)
    words = [*QUICK, "--steps", 5, "--out", tmp_path]
    assert mind(*words) == 130 and read_tensors(tmp_path / "rows/gim/seed-0/snapshot.safetensors")[1]["step"] == 3
    assert mind(*words) == 0 and len(calls) == 5


COUNTING = """
import torch, memops

class Counting(memops.MemoryOperator):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.register_buffer("reads", torch.zeros(()))

    def read(self, state, target, embed, generator):
        self.reads += self.training
        return self.select(state, [-1], embed)

@memops.hookimpl
def memops_operators():
    return {"counting": Counting}
"""


@posix
def test_a_signal_waits_for_neither_a_long_step_nor_a_validation_and_loses_nothing(tmp_path, monkeypatch):
    (plugin := tmp_path / "counting.py").write_text(COUNTING)
    words = ["--plugin", plugin, "--memory", "counting", *QUICK, "--steps", 4]
    words += sets(train__batch=3, train__micro_batch=1, train__save_every=600, monitor__clips=1, monitor__times=2)
    assert mind(*words, "--out", tmp_path / "alone") == 0
    out, calls = tmp_path / "stopped", []

    def signalling(method, at):
        def wrapped(*arguments):
            calls.append(method.__name__)
            if calls.count(method.__name__) == at:
                os.kill(os.getpid(), signal.SIGTERM)
            return method(*arguments)

        return wrapped

    def saved():
        tensors, notes = read_tensors(out / "rows/counting/seed-0/snapshot.safetensors")
        return notes["step"], int(tensors["model.memory.reads"])

    monkeypatch.setattr(Learner, "forward", signalling(Learner.forward, at=4))
    monkeypatch.setattr(Rollout, "step_together", signalling(Rollout.step_together, at=1))
    assert mind(*words, "--out", out) == 130 and calls == ["forward"] * 4 and saved() == (1, 3)
    assert mind(*words, "--out", out) == 130 and calls == ["forward"] * 7 + ["step_together"] and saved() == (2, 6)
    assert mind(*words, "--out", out) == 0 and outcome(out) == outcome(tmp_path / "alone")
    for key in ("curve", "validation"):
        assert rows(out)["counting"][key] == rows(tmp_path / "alone")["counting"][key] != []


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_file_is_replaced_or_deleted_while_open_or_mapped_which_windows_refuses(tmp_path, monkeypatch):
    """Training and a rollout are resumed, and a cached array that has been read is made again."""
    touched, in_use, calls, step = set(), [], [], Rollout.step_together

    def guarded(change):
        def wrapped(path, *other, **options):
            target = (other[0] if other else path).resolve()
            if target.exists():
                touched.add(target.suffix)
                is_open = any(link.resolve() == target for link in list(Path("/proc/self/fd").iterdir()))
                if is_open or f"{target}\n" in Path("/proc/self/maps").read_text():
                    in_use.append(target.relative_to(tmp_path))
            return change(path, *other, **options)

        return wrapped

    def interrupted(rollouts, paths):
        calls.append(rollouts[0].chunk)
        if len(calls) in (1, 5):  # the first is a validation's
            raise KeyboardInterrupt
        return step(rollouts, paths)

    monkeypatch.setattr(Rollout, "step_together", interrupted)
    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, guarded(getattr(Path, name)))
    words = ["--memory", "recent", *QUICK, *sets(monitor__clips=1, monitor__times=2, monitor__frames=1)]
    words += [*sets(train__save_every=0), "--out", tmp_path]
    assert mind(*words) == 130
    for path in tmp_path.glob("cache/latents/*.npy"):
        os.truncate(path, 200)
    assert [mind(*words), mind(*words)] == [130, 0] and calls[3:6] == [0, 1, 1]
    assert touched >= {".npy", ".safetensors"} and in_use == []


def test_a_rollout_resumes_at_its_chunk_and_finished_work_is_skipped(tmp_path, monkeypatch):
    words, calls, step = ["--memory", "sweep", *QUICK, *sets(world__future=6)], [], Rollout.step_together
    assert mind(*words, "--out", tmp_path / "alone") == 0

    def interrupted(rollouts, paths):
        calls.append(rollouts[0].chunk)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return step(rollouts, paths)

    monkeypatch.setattr(Rollout, "step_together", interrupted)
    assert [mind(*words, "--out", tmp_path / "stopped") for _ in range(3)] == [130, 0, 0]
    assert calls == [0, 1, 2, 2, 0, 1, 2] and outcome(tmp_path / "stopped") == outcome(tmp_path / "alone")


def test_scores_do_not_depend_on_the_batch_and_a_batch_resumes_exactly(tmp_path, monkeypatch):
    """Retrieval draws random points, and the gaps give the clips of one batch histories of different lengths."""
    words = ["--memory", "context-as-memory", "--data", "suite", *QUICK, *sets(data__gap=16, world__test_clips=1)]
    words += ["--cache", tmp_path / "cache"]
    assert mind(*words, *sets(run__batch=1), "--out", tmp_path / "singly") == 0
    assert mind(*words, "--out", tmp_path / "together") == 0
    singly, together = (
        [clip["per_frame"]["psnr"] for row in results(tmp_path / out)["rows"] for clip in row["clips"]]
        for out in ("singly", "together")
    )
    torch.testing.assert_close(singly, together, atol=0.005, rtol=0)

    sizes, step = [], Rollout.step_together

    def interrupted(rollouts, paths):
        sizes.append(len(rollouts))
        if len(sizes) == 4:
            raise KeyboardInterrupt
        return step(rollouts, paths)

    monkeypatch.setattr(Rollout, "step_together", interrupted)
    assert [mind(*words, "--out", tmp_path / "stopped") for _ in range(2)] == [130, 0]
    assert sizes == [1, 1, 4, 4, 4] and outcome(tmp_path / "stopped") == outcome(tmp_path / "together")


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    old, new, save = small_model("gim"), small_model("ssm", layers=2), safetensors.torch.save_file
    old.save_pretrained(tmp_path)

    def filling(tensors, path, metadata):
        save(tensors, path, metadata)
        if "queries" in tensors:
            os.truncate(path, 100)
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", filling)
    with pytest.raises(OSError, match="No space"):
        new.save_pretrained(tmp_path)
    torch.testing.assert_close(WorldModel.from_pretrained(tmp_path).state_dict(), old.state_dict(), rtol=0, atol=0)
    assert len(list(tmp_path.iterdir())) == 3


def test_a_used_folder_refuses_other_settings_and_a_second_run(tmp_path, capsys):
    words = ["--memory", "recent", *QUICK, "--out", tmp_path]
    assert mind(*words) == 0
    assert mind(*words, "--steps", 3) == 2 and "train.steps: 2 → 3" in errors(capsys)[0]
    with workspace.locked(tmp_path):
        assert mind(*words) == 2 and "another run is using" in errors(capsys)[0]
    assert mind(*words, "--memory", "uniform") == 0 and {"recent", "uniform"} <= set(rows(tmp_path))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_no_pickle_is_read_and_no_named_code_is_run(tmp_path, capsys):
    small_model().save_pretrained(folder := tmp_path / "checkpoint")
    torch.save(Trap(tmp_path / "sprung"), folder / "memory.safetensors")
    with pytest.raises(MemopsError, match="not a whole safetensors file"):
        WorldModel.from_pretrained(folder)
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('"gim"', '"os.system"'))
    assert mind("--checkpoint", folder, *SHORT, "--out", tmp_path / "out") == 2
    assert "unknown memory 'os.system'" in errors(capsys)[0] and not (tmp_path / "sprung").exists()
