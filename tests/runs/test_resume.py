"""No work is lost, and an interrupted run ends as one left alone does."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
import warm
from helpers import QUICK, SHORT, errors, mind, outcome, results, rows, sets, small_model

from benchmarks.planning import workspace
from memops import MemopsError, Rollout, WorldModel
from memops.files.storage import atomic, read_tensors
from memops.nn.learner import Learner

KILLS = int(os.environ.get("MEMOPS_KILLS", 4))
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def wait_until(ready, process):
    while not ready():
        assert process.is_alive(), "the run ended before it could be stopped"
        time.sleep(0.005)


@posix
def test_sigkill_at_random_moments_in_every_stage(tmp_path):
    """Set MEMOPS_KILLS=20 for the long version."""
    size = sets(world__train_clips=4 * KILLS, world__test_clips=KILLS, world__context=20, world__future=8)
    words = ["--steps", str(5 * KILLS), "--metrics", "psnr,ssim,rpe", *size, *sets(train__save_every=0)]
    words += sets(train__batch=2, monitor__clips=1, monitor__times=2)
    assert mind(*words, "--out", tmp_path / "alone") == 0
    out, rng = tmp_path / "killed", random.Random(0)

    def files(pattern):
        return {(path, path.exists() and path.stat().st_ino) for path in out.glob(pattern)}

    stages = ["cache/*/*.npy", "rows/gim/*/snapshot.*", "rows/gim/*/1st_data/*/*/video.mp4", "rows/frozen/**/*.mp4"]
    for kill in range(KILLS):
        pattern = stages[kill * len(stages) // KILLS]
        before, process = files(pattern), warm.start("-m", "lean", *words, "--out", out)
        wait_until(lambda: files(pattern) - before, process)  # noqa: B023
        time.sleep(rng.uniform(0, 0.05))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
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
    assert sizes == [1, 1, 7, 7, 7] and outcome(tmp_path / "stopped") == outcome(tmp_path / "together")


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
    assert "its memory 'os.system' comes from a plugin" in errors(capsys)[0] and not (tmp_path / "sprung").exists()


def test_what_a_killed_run_was_writing_is_removed_and_what_a_live_one_is_writing_stays(tmp_path):
    out, cache = tmp_path / "out", tmp_path / "cache"
    killed = "import os, sys, pathlib; from memops.files.storage import atomic\n"
    killed += "held = [atomic(pathlib.Path(folder, 'file')) for folder in sys.argv[1:]]\n"
    killed += "[draft.__enter__().write_text('half') for draft in held]; os._exit(0)"
    folders = [out, out / "previews", out / "rows/recent/seed-0", cache / "latents"]
    warm.run("-c", killed, *folders)
    (out / ".draft-0123abcd").touch()  # as earlier versions named them
    assert len(list(tmp_path.rglob(".draft-*"))) == 5
    with atomic(cache / "latents/of-another-run") as live:
        live.write_text("half")
        assert mind("--memory", "recent", *QUICK, "--cache", cache, "--out", out) == 0
        assert list(tmp_path.rglob(".draft-*")) == [live]


def test_a_run_json_that_is_cut_short_gets_a_remedy_that_works(tmp_path, capsys, trainings):
    words = ["--memory", "recent", *QUICK, "--out", tmp_path]
    assert mind(*words) == 0
    os.truncate(tmp_path / "run.json", 200)
    assert mind(*words) == 2
    (error,) = errors(capsys)
    assert f"{tmp_path / 'run.json'}: is damaged" in error and "delete it and run the command" in error
    (tmp_path / "run.json").unlink()
    assert mind(*words) == 0 and trainings == ["recent"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("suffix", [".npy", ".json", ".mp4", ".html"])
def test_a_full_disk_names_the_file_and_the_run_goes_on_afterwards(suffix, tmp_path, capsys, monkeypatch):
    words, with_name = ["--memory", "recent", *QUICK, "--out", tmp_path], Path.with_name

    def on_a_full_disk(path, name):
        draft = with_name(path, name)
        if name.startswith(".draft-") and path.suffix == suffix:
            draft.symlink_to("/dev/full")
        return draft

    with monkeypatch.context() as patch:
        patch.setattr(Path, "with_name", on_a_full_disk)
        assert mind(*words) == 2
    error = errors(capsys)[-1]
    assert str(tmp_path) in error and f"{suffix}: cannot be written" in error and "Free some space" in error
    assert mind(*words) == 0


@pytest.mark.parametrize(("stage", "advice"), [("in_training", "train.micro_batch=4"), ("in_rollouts", "run.batch=8")])
def test_running_out_of_memory_names_a_setting_under_which_the_row_goes_on(stage, advice, probe, tmp_path, capsys):
    calls = []

    def allocate():
        calls.append(stage)
        if len(calls) == 3:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    getattr(probe, stage).append(allocate)
    words = ["--plugin", "probe", "--memory", "probe", *QUICK, "--steps", 3, *sets(train__batch=8), "--out", tmp_path]
    assert mind(*words) == 1 and f"--set {advice}" in errors(capsys)[-1]
    assert mind(*words, "--set", advice) == 0
    assert len(calls) == 5  # a step in two halves, or the second clip's two chunks: nothing finished is redone


def test_recall_goes_on_where_it_stopped(probe, tmp_path):
    words = ["recall", "--plugin", "probe", "--memory", "probe", "--data", "room"]
    words += [*sets(world__context=20, world__future=2, world__test_clips=3, model__chunk=2), "--out"]
    reads = []

    def read():
        reads.append(1)
        if len(reads) == 3:
            raise KeyboardInterrupt

    probe.in_rollouts.append(read)
    assert [mind(*words, tmp_path / "stopped") for _ in range(3)] == [130, 0, 0] and len(reads) == 4
    assert mind(*words, tmp_path / "alone") == 0
    assert results(tmp_path / "stopped")["rows"] == results(tmp_path / "alone")["rows"]


def test_a_memory_that_draws_from_torchs_own_generator_gets_the_same_numbers_in_every_run(tmp_path, probe):
    drawn = []
    probe.in_training.append(lambda: drawn.append(torch.rand(()).item()))
    for seed in (1, 2):
        torch.manual_seed(seed)
        assert mind("--plugin", "probe", "--memory", "probe", *QUICK, "--out", tmp_path / str(seed)) == 0
    first, second = drawn[: len(drawn) // 2], drawn[len(drawn) // 2 :]
    assert first[-2:] == second[-2:] and first[-2] != first[-1]
