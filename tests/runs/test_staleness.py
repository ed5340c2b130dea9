"""No table holds a score that today's code and weights would not give."""

import importlib
import shutil
import signal

import lean
import pytest
import torch
from helpers import BRIEF, QUICK, TINY, mind, outcome, results, rows, sets
from PIL import Image

import memops
from benchmarks.provenance.digests import Code
from memops import harness

MEMORY = """
import memops
{imports}

class Scaled(memops.MemoryOperator):
    def read(self, state, target, embed, generator):
        tokens = self.select(state, [-1], embed)
        return memops.Tokens({scale} * tokens.values, tokens.positions)

@memops.hookimpl
def memops_operators(): return {{"scaled": Scaled}}
"""
BACKBONE = """
import memops
from backbones.wan import Wan
from backbones.wan_conditions import WanConfig

class Mine(Wan):
    def __init__(self, config, **arguments):
        small = dict(width=12, ffn_width=8, heads=1, layers=1, patch=4, freq_width=8, text_width=0)
        super().__init__(WanConfig(**small), **arguments)
    def patches(self, latents):
        return {scale} * super().patches(latents)

@memops.hookimpl
def memops_backbones(): return {{"mine": Mine}}
"""
CODEC = """
import memops
from backbones.thumbnail import Thumbnail

class Mine(Thumbnail):
    def encode(self, frames):
        return ({scale} * latent for latent in super().encode(frames))

@memops.hookimpl
def memops_codecs(): return {{"mine": Mine}}
"""
ESTIMATOR = """
import memops, torch

class Mine(memops.Estimator):
    def __call__(self, frames, intrinsics):
        c2w = torch.eye(4).repeat(len(list(frames)), 1, 1)
        c2w[:, 0, 3] = torch.arange(len(c2w)) ** {scale}
        return memops.Estimate(memops.Cameras.from_c2w(c2w))

@memops.hookimpl
def memops_estimators(): return {{"mine": Mine}}
"""


@pytest.fixture
def plugin(tmp_path):
    """Writes the plugin, always to one path, and returns the flags that load it."""

    def write(template, scale, imports=""):
        (tmp_path / "mine.py").write_text(template.format(scale=scale, imports=imports))
        return ["--plugin", tmp_path / "mine.py"]

    return write


def psnr(out):
    return {name: row["metrics"]["psnr"] for name, row in rows(out).items()}


def test_a_row_of_an_edited_backbone_leaves_the_table_and_keeps_its_files(plugin, tmp_path, capsys):
    words = ["--backbone", "mine", *BRIEF, "--out", out := tmp_path / "out"]
    assert mind(*plugin(BACKBONE, 1), "--memory", "recent", *words) == 0
    assert mind(*plugin(BACKBONE, 2), "--memory", "uniform", *words) == 0
    assert "recent" not in rows(out) and (out / "rows/recent/seed-0/checkpoint").exists()
    reason = "the code of its backbone changed"
    assert reason in capsys.readouterr().err and [row["name"] for row in results(out)["stale"]] == ["recent"]
    assert all(reason in (out / name).read_text() for name in ("report.html", "tables.md", "tables.tex"))

    assert mind(*plugin(BACKBONE, 1), "--memory", "recent", *words) == 0
    assert "recent" in rows(out) and "uniform" not in rows(out)


def test_an_edited_codec_gives_what_a_fresh_folder_does(plugin, tmp_path):
    words = ["--memory", "recent", *sets(codec__name="mine"), *QUICK, "--out"]
    assert mind(*plugin(CODEC, 1), *words, tmp_path / "used") == 0
    before = psnr(tmp_path / "used")
    for out in ("used", "fresh"):
        assert mind(*plugin(CODEC, 2), *words, tmp_path / out) == 0
    after = psnr(tmp_path / "used")
    assert (
        after == psnr(tmp_path / "fresh") and after["codec"] != before["codec"] and after["recent"] != before["recent"]
    )


def test_an_edit_to_a_module_that_a_plugin_imports_is_seen(plugin, tmp_path, trainings):
    words = [*plugin(MEMORY, "constants_of_mine.SCALE", "import constants_of_mine"), "--memory", "scaled", *QUICK]
    scores = []
    for text in ("SCALE = 1", '"""Only words."""\nSCALE = 1  # and a comment', "SCALE = 9"):
        (tmp_path / "constants_of_mine.py").write_text(text)
        importlib.invalidate_caches()
        assert mind(*words, "--out", tmp_path / "out") == 0
        scores.append(psnr(tmp_path / "out")["scaled"])
    assert scores[0] == scores[1] != scores[2] and trainings == ["scaled", "scaled"]


def test_a_replaced_checkpoint_is_trained_again(tmp_path):
    words = ["--memory", "recent", *QUICK, "--out", tmp_path]
    assert mind(*words, "--seed", "0,1") == 0
    before = outcome(tmp_path)["weights"]
    shutil.copytree(*(tmp_path / f"rows/recent/seed-{seed}/checkpoint" for seed in (1, 0)), dirs_exist_ok=True)
    assert mind(*words, "--accept-changes") == 0
    assert before.items() <= outcome(tmp_path)["weights"].items()


def test_an_edited_estimator_is_not_answered_from_a_shared_cache(plugin, tmp_path):
    def error(scale, out, cache):
        words = ["--memory", "recent", *QUICK, "--estimator", "mine", "--metrics", "rpe", "--cache", tmp_path / cache]
        assert mind(*plugin(ESTIMATOR, scale), *words, "--out", tmp_path / out) == 0
        row = rows(tmp_path / out)["recent"]
        return row["metrics"]["rpe_trans"], row["floor"]["rpe_trans"]

    old, shared, fresh = error(1, "a", "cache"), error(3, "b", "cache"), error(3, "c", "other")
    assert shared == fresh and old[0] != shared[0] and old[1] != shared[1]


def test_a_plugin_saved_while_an_earlier_row_trains_is_redone_by_the_next_run(plugin, probe, tmp_path):
    words = [*plugin(MEMORY, 1), "--plugin", "probe", "--memory", "probe,scaled", *QUICK, "--out"]
    probe.in_training.append(lambda: plugin(MEMORY, 9))
    assert mind(*words, tmp_path / "used") == 0
    old = psnr(tmp_path / "used")["scaled"]
    assert mind(*words, tmp_path / "used") == mind(*words, tmp_path / "fresh") == 0
    assert psnr(tmp_path / "used")["scaled"] == psnr(tmp_path / "fresh")["scaled"] != old


def test_a_change_can_be_accepted_even_after_its_row_began_anew(plugin, tmp_path, trainings):
    words = ["--memory", "scaled", *QUICK, "--out", tmp_path / "out"]
    assert mind(*plugin(MEMORY, 1), *words) == 0
    before = psnr(tmp_path / "out")
    assert mind(*plugin(MEMORY, "1 / 0"), *words) == 1
    assert mind(*plugin(MEMORY, "1.0"), *words, "--accept-changes") == 0
    assert mind(*plugin(MEMORY, "1.0"), *words) == 0
    assert psnr(tmp_path / "out") == before and trainings == ["scaled", "scaled"]


def test_a_row_whose_plugin_is_not_loaded_stays_until_its_file_changes(plugin, tmp_path):
    words = [*QUICK, "--out", tmp_path / "out"]
    assert mind(*plugin(MEMORY, 1), "--memory", "scaled", *words) == 0
    assert mind("--memory", "recent", *words) == 0 and "scaled" in rows(tmp_path / "out")
    plugin(MEMORY, 2)
    assert mind("--memory", "recent", *words) == 0 and "scaled" not in rows(tmp_path / "out")


def test_a_new_metric_reaches_the_rows_that_were_not_asked_for(tmp_path, trainings):
    assert mind("--memory", "recent", *QUICK, "--out", tmp_path) == 0
    assert mind("--memory", "uniform", *QUICK, "--metrics", "correlation", "--out", tmp_path) == 0
    assert set(rows(tmp_path)["recent"]["metrics"]) == {"correlation"} and trainings == ["recent", "uniform"]


def test_a_class_of_a_notebook_counts_by_its_code_and_the_globals_that_it_names():
    def digest(*cells):
        names = {"__name__": "__main__", "memops": memops}
        for cell in cells:
            exec(cell, names)
        return Code(names["Mine"]).digest

    helper = "SCALE = {'by': 2}\ndef scaled(x): return SCALE['by'] * x"
    memory = "class Mine(memops.MemoryOperator):\n def read(self, *_): return scaled(1)"
    first = digest(helper, memory)
    assert first == digest(helper, "unrelated = 1", "\n\n" + memory)
    edits = [("SCALE['by'] = 3",), ("def scaled(x): return x",), (memory.replace("(1)", "(2)"),), ("Mine.k = 1",)]
    assert len({first, *(digest(helper, memory, *cells) for cells in edits)}) == 5


def test_two_classes_from_one_function_are_told_apart(tmp_path):
    def make(scale):
        class Scaled(memops.MemoryOperator):
            def read(self, state, target, embed, generator):
                tokens = self.select(state, [-1], embed)
                return memops.Tokens(scale * tokens.values, tokens.positions)

        return Scaled

    runs = [harness.run(make(scale), steps=1, metrics="psnr", settings=TINY, out=tmp_path) for scale in (1, 9)]
    assert runs[0].row("scaled").metrics != runs[1].row("scaled").metrics


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run of `recent`. Copy it before running in it."""
    out = tmp_path_factory.mktemp("finished")
    with lean.with_extras("previews"):
        assert mind("--memory", "recent", *QUICK, "--out", out) == 0
    return out


@pytest.mark.usefixtures("with_previews")
@pytest.mark.parametrize(
    "pattern",
    [
        "cache/latents/*.npy",
        "cache/scores/*.json",
        "previews/*",
        "rows/recent/seed-0/1st_data/*/*/video.mp4",
        "rows/recent/seed-0/notes/*/*.json",
        "rows/recent/seed-0/*.json",
        "rows/recent/seed-0/checkpoint/backbone.safetensors",
    ],
)
def test_what_a_run_made_it_makes_again_if_it_is_cut_short(pattern, finished, tmp_path, capsys):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    before, damaged = outcome(tmp_path)["scores"], list(tmp_path.glob(pattern))
    for path in damaged:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert mind("--memory", "recent", "--memory", "uniform", *QUICK, "--out", tmp_path) == 0
    said = capsys.readouterr().err
    assert damaged and (any(f"{path} is damaged" in said for path in damaged) or "starting anew" in said)
    assert before.items() <= outcome(tmp_path)["scores"].items()


def test_a_snapshot_or_a_partial_rollout_that_is_cut_short_is_made_again(tmp_path, monkeypatch, capsys):
    words = ["--memory", "recent", *QUICK, "--out"]
    assert mind(*words, tmp_path / "alone") == 0
    row = tmp_path / "cut/rows/recent/seed-0"
    (row / "notes/mem_test").mkdir(parents=True)
    shutil.copy(tmp_path / "alone/rows/recent/seed-0/provenance.json", row)
    paths = [row / "snapshot.safetensors", row / "notes/mem_test/not-mind-mem-test-0000.safetensors"]
    for path in paths:
        memops.files.storage.write_tensors(path, {"0": torch.zeros(99)})
        path.write_bytes(path.read_bytes()[:-9])
    assert mind(*words, tmp_path / "cut") == 0 and outcome(tmp_path / "cut") == outcome(tmp_path / "alone")
    said = capsys.readouterr().err
    assert all(f"{path} is damaged" in said for path in paths)


def files_under(folder):
    """Each file with its inode, which is another after the file has been written again."""
    return {path: path.stat().st_ino for path in folder.rglob("*") if path.is_file()}


def test_an_accepted_edit_fits_and_encodes_nothing_again_and_still_measures_again(tmp_path, trainings):
    source = "import memops\nfrom backbones.autoencoder import Autoencoder\nclass Mine(Autoencoder):\n    unused = {}\n"
    source += "@memops.hookimpl\ndef memops_codecs(): return dict(mine=Mine)\n"
    words = ["--plugin", tmp_path / "mine.py", *QUICK, "--out", out := tmp_path / "out"]
    words += sets(codec__name="mine", codec__steps=2, codec__width=4)

    def encoded():
        return {path: inode for path, inode in files_under(out / "cache").items() if path.parent.name != "scores"}

    (tmp_path / "mine.py").write_text(source.format(1))
    assert mind(*words, "--memory", "recent") == 0
    before = encoded()
    (tmp_path / "mine.py").write_text(source.format(2))
    assert mind(*words, "--memory", "recent", "--accept-changes") == 0
    assert mind(*words, "--memory", "uniform") == 0
    assert encoded() == before and trainings == ["recent", "uniform"] and {"recent", "uniform"} <= set(rows(out))

    (tmp_path / "mine.py").write_text(source.format(3))  # what was accepted was that one edit
    assert mind(*words, "--memory", "recent") == 0 and trainings[2:] == ["recent"] and encoded() != before


TAGGED = """
import attrs, memops

class Tagged(memops.MemoryOperator):
    Config = attrs.make_class("Config", {"tag": attrs.field(default="", type=str)}, frozen=True)

    def read(self, state, target, embed, generator):
        return self.select(state, [0 if self.config.tag.isupper() else -1], embed)

@memops.hookimpl
def memops_operators(): return {"m": Tagged}
"""


def test_text_that_happens_to_name_the_runs_folder_keeps_its_row(tmp_path, monkeypatch, trainings):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tagged.py").write_text(TAGGED)
    words = ["--plugin", "tagged.py", "--memory", "m:tag=runs", *QUICK, "--out", "runs/r", "--cache", "runs/cache"]
    assert [mind(*words) for _ in range(3)] == [0, 0, 0] and trainings == ["m"]


@pytest.mark.parametrize("how", [["--memory", "m:tag=K,m:tag=k"], ["--memory", "m", "--vary", "memory.tag=K,k"]])
def test_values_that_differ_in_case_are_two_rows_with_folders_that_differ_in_more(how, tmp_path):
    (tmp_path / "tagged.py").write_text(TAGGED)
    out = tmp_path / "out"
    assert mind("--plugin", tmp_path / "tagged.py", *how, *QUICK, "--out", out) == 0
    scores = [score for name, score in psnr(out).items() if "tag=" in name]
    folders = {str(path.relative_to(out)).lower() for path in out.rglob("checkpoint")}
    assert len(set(scores)) == len(folders) == 2


def zero_after(path, kept):
    content = path.read_bytes()
    path.write_bytes(content[:kept] + bytes(len(content) - kept))


def test_latents_that_are_damaged_at_their_full_length_are_made_again(tmp_path, capsys):
    words = ["--memory", "recent", *QUICK, "--cache", tmp_path / "cache", "--out"]
    assert mind(*words, tmp_path / "a") == 0
    damaged = list(tmp_path.glob("cache/latents/*.npy"))
    for path in damaged:
        zero_after(path, 4096)
    assert mind(*words, tmp_path / "b") == 0 and psnr(tmp_path / "b") == psnr(tmp_path / "a")
    said = capsys.readouterr().err
    assert damaged and all(f"{path} is damaged" in said for path in damaged)


def test_a_saved_generation_that_is_damaged_at_its_full_length_is_made_again(probe, tmp_path, capsys):
    assert mind("--plugin", "probe", "--memory", "probe", *QUICK, "--out", tmp_path / "run") == 0
    Image.new("RGB", (64, 48), "red").save(tmp_path / "start.png")
    words = ["generate", "--plugin", "probe", "--checkpoint", tmp_path / "run/rows/probe/seed-0/checkpoint"]
    words += ["--image", tmp_path / "start.png", "--keys", "w*8", "--out"]
    assert mind(*words, tmp_path / "alone.mp4") == 0

    reads = iter(range(99))
    probe.in_rollouts.append(lambda: next(reads) == 2 and signal.raise_signal(signal.SIGINT))
    assert mind(*words, tmp_path / "stopped.mp4") == 130
    (saved,) = tmp_path.glob(".stopped-*.safetensors")
    zero_after(saved, 4096)
    assert mind(*words, tmp_path / "stopped.mp4") == 0 and f"{saved} is damaged" in capsys.readouterr().err
    assert (tmp_path / "stopped.mp4").read_bytes() == (tmp_path / "alone.mp4").read_bytes()


def test_a_row_that_starts_anew_is_a_new_run_of_its_tracker_and_a_resumed_one_is_not(plugin, tmp_path, monkeypatch):
    from benchmarks.experiment import row_training

    ids, tracking = [], row_training.tracking
    monkeypatch.setattr(row_training, "tracking", lambda _, *rest: ids.append(rest[-1]) or tracking((), *rest))
    words = ["--memory", "scaled", *QUICK, "--log", "wandb", "--out", tmp_path / "out"]
    assert [mind(*plugin(MEMORY, scale), *words) for scale in ("1 / 0", "1 / 0", 1)] == [1, 1, 0]
    assert ids[0] == ids[1] != ids[2]
