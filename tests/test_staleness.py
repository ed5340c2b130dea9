"""No table holds a score that today's code and weights would not give."""

import importlib
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import DATA, ENV, QUICK, ROOT, TINY, errors, mind, outcome, results, rows, sets

import memops
from benchmarks.provenance.digests import Code
from benchmarks.training import loop
from memops import harness

pytestmark = pytest.mark.usefixtures("without_charts")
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


@pytest.fixture
def trainings(monkeypatch):
    """The memories that were trained, in order."""
    names, gradients = [], loop._gradients

    def counted(module, learner, samples, step, *rest):
        names.extend([learner.model.config.memory.name] if step == 0 else [])
        return gradients(module, learner, samples, step, *rest)

    monkeypatch.setattr(loop, "_gradients", counted)
    return names


def psnr(out):
    return {name: row["metrics"]["psnr"] for name, row in rows(out).items()}


def test_a_row_of_an_edited_backbone_leaves_the_table_and_keeps_its_files(plugin, tmp_path, capsys):
    words = ["--backbone", "mine", *QUICK, "--out", out := tmp_path / "out"]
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


def test_an_edit_to_a_built_in_memory_is_seen_and_spares_the_other_rows(tmp_path):
    for name in ("memops", "backbones", "teachers", "benchmarks"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.path[:] = [p for p in sys.path if p != {str(ROOT)!r}]")
    command = [sys.executable, "-m", "benchmarks.mind", "--memory", "uniform,recent", *QUICK, "--out", "out"]

    def run():
        options = {"cwd": tmp_path, "env": ENV | {"PYTHONPATH": str(tmp_path)}, "capture_output": True, "text": True}
        return subprocess.run(command, check=True, **options).stderr, psnr(tmp_path / "out")

    _, before = run()
    path = tmp_path / "memops/operators/uniform.py"
    path.write_text(path.read_text().replace("self.select(state, index", "self.select(state, 0 * index"))
    said, after = run()
    assert [name for name in after if after[name] != before[name]] == ["uniform"]
    assert said.count("starting anew") == 1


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


def test_a_plugin_saved_while_an_earlier_row_trains_is_redone_by_the_next_run(plugin, tmp_path, monkeypatch):
    words, gradients = [*plugin(MEMORY, 1), "--memory", "recent,scaled", *QUICK, "--out"], loop._gradients
    with monkeypatch.context() as patch:
        patch.setattr(loop, "_gradients", lambda *arguments: plugin(MEMORY, 9) and gradients(*arguments))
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


def test_a_weights_file_that_a_setting_names_counts(tmp_path):
    import attrs

    from benchmarks.provenance.parts import describe
    from memops.config import Choice
    from memops.registry import registry

    class Loading(memops.Teacher):
        Config = attrs.make_class("Config", {"weights": attrs.field(default="", type=str)}, frozen=True)

    choice, keys = Choice(registry().adopt("teacher", Loading), {"weights": str(tmp_path / "w.bin")}), set()
    for content in (b"one", b"two", b"one"):
        (tmp_path / "w.bin").write_bytes(content)
        keys.add(describe("teacher", choice).key)
    assert len(keys) == 2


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
def test_what_a_run_made_it_makes_again_if_it_is_cut_short(pattern, tmp_path, capsys):
    words = ["--memory", "recent", *QUICK, "--out", tmp_path]
    assert mind(*words) == 0
    before, damaged = outcome(tmp_path)["scores"], list(tmp_path.glob(pattern))
    for path in damaged:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    capsys.readouterr()
    assert mind(*words, "--memory", "uniform") == 0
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
        memops.storage.write_tensors(path, {"0": torch.zeros(99)})
        path.write_bytes(path.read_bytes()[:-9])
    assert mind(*words, tmp_path / "cut") == 0 and outcome(tmp_path / "cut") == outcome(tmp_path / "alone")
    said = capsys.readouterr().err
    assert all(f"{path} is damaged" in said for path in paths)


RELEASED = sets(world__train_clips=2, world__test_clips=1, world__context=6, world__future=2)
RELEASED += sets(backbone__width=12, backbone__heads=1, backbone__layers=1, backbone__ffn_width=16)
RELEASED += ["--steps", 2, "--metrics", "psnr"]


def test_a_run_folder_of_the_first_release_opens_whole_and_goes_on(tmp_path, trainings, capsys):
    """`data/run-0.1.0` was written by version 0.1.0, with the flags above. Never write it again."""
    out = shutil.copytree(DATA / "run-0.1.0", tmp_path / "out")
    old = psnr(out)
    assert {row.name: row.metrics["psnr"] for row in harness.load_results(out).rows} == old
    assert mind("report", out) == 0 and results(out) == results(DATA / "run-0.1.0")
    assert memops.WorldModel.from_pretrained(out / "rows/recent/seed-0/checkpoint").backbone.width == 12

    assert mind("--memory", "uniform", *RELEASED, "--out", out) == 0
    assert "recent" not in rows(out) and "--accept-changes" in results(out)["stale"][0]["error"]
    assert mind("--memory", "uniform", *RELEASED, "--accept-changes", "--out", out) == 0
    assert mind("--memory", "recent", *RELEASED, "--out", out) == 0
    assert {name: psnr(out)[name] for name in old} == pytest.approx(old, abs=1e-3) and trainings == ["uniform"]
    assert mind("--memory", "recent", *RELEASED, *sets(train__replay=0), "--out", out) == 2
    assert "train.replay: 0.5 → 0" in errors(capsys)[-1]
