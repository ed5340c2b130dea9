"""What a digest covers: the code that a stage runs, and the weights that a setting names."""

import ast
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import attrs
import pytest
import warm
from helpers import QUICK, ROOT, mind, rows, sets

import memops
from benchmarks.evaluation import stage as generation
from benchmarks.experiment import row_runner, row_training
from benchmarks.experiment.validation import Monitor
from benchmarks.provenance import digests, parts, weights
from benchmarks.training import stage as training
from memops import sources
from memops.config import Choice
from memops.registry import registry

PACKAGES = ("memops", "backbones", "teachers", "benchmarks")


class Executed:
    """Notes the files of ours whose functions run inside a block, but for those that run to watch or to import."""

    def __init__(self):
        self.files, self.paused_by = set(), None

    def __enter__(self):
        sys.setprofile(self.note)

    def __exit__(self, *_):
        sys.setprofile(None)

    def note(self, frame, event, _):
        if self.paused_by is not None:
            self.paused_by = None if event == "return" and frame is self.paused_by else self.paused_by
        elif event == "call":
            code = frame.f_code
            is_callback = code.co_filename in (row_training.__file__, sys.modules[Monitor.__module__].__file__)
            if is_callback or code.co_name == "<module>" or frame.f_globals.get("__name__", "").endswith(".lineage"):
                self.paused_by = frame
            else:
                self.files.add(code.co_filename)

    def ours(self):
        paths = {Path(file).resolve() for file in self.files if file.endswith(".py")}
        return {path for path in paths if sources.is_ours(path) and not sources.computes_nothing(path)}


@pytest.mark.parametrize("data", ["room", "folder"])
@pytest.mark.usefixtures("with_controls", "with_timing")
def test_every_file_that_a_stage_executes_is_in_a_digest_of_its_row(data, exported, tmp_path, monkeypatch):
    covered, executed, describe = {}, {}, digests.Code.__init__

    def described(self, *things):
        describe(self, *things)
        covered[self.digest] = set(self.files)

    def train(job, *rest):
        with executed.setdefault((job.model.config.memory.name, "training"), Executed()):
            return training.train(job, *rest)

    def generate(maker, batches):
        with executed.setdefault((maker.job.videos.folder.parent.name, "generation"), Executed()):
            return list(generation.generate(maker, batches))

    monkeypatch.setattr(digests.Code, "__init__", described)
    monkeypatch.setattr(row_training, "stage", SimpleNamespace(train=train, CurrentModel=None))
    monkeypatch.setattr(row_runner, "stage", SimpleNamespace(generate=generate, batches=generation.batches))
    words = ["--memory", "gim,mosaic", *QUICK, "--steps", 1, *sets(train__own_history=1)]
    if data == "folder":
        words += ["--data", exported, *sets(data__true_depth=False, codec__name="learned", codec__steps=1)]
    assert mind(*words, "--out", tmp_path) == 0

    assert len(executed) == len(rows(tmp_path)) + 2
    for (name, stage), ran in executed.items():
        provenance = rows(tmp_path)[name]["provenance"]
        other = "generation" if stage == "training" else "training"
        files = set().union(*(covered[part["source"]] for role, part in provenance.items() if role != other))
        assert ran.ours() and not ran.ours() - files, (name, stage)


class Clone:
    """A copy of the source, to edit and to run in a process of its own."""

    def __init__(self, folder):
        self.folder = folder
        for name in PACKAGES:
            shutil.copytree(ROOT / name, folder / name)

    def edit(self, file, old, new):
        text = (self.folder / file).read_text(encoding="utf-8")
        assert old in text
        (self.folder / file).write_text(text.replace(old, new), encoding="utf-8")

    def python(self, *words):
        """The checkout is on the path too, after this copy, as it is when installed editable."""
        env = {"PYTHONPATH": os.pathsep.join([str(self.folder), str(ROOT)])}
        return warm.run(*words, cwd=self.folder, env=env, other_copy=True)

    def run(self, *words, out="out"):
        said = self.python("-m", "lean", *QUICK, "--jobs", 1, *words, "--out", out)
        return said, {name: row["metrics"]["psnr"] for name, row in rows(self.folder / out).items()}


def test_an_edit_redoes_the_rows_that_it_reaches_and_no_others(tmp_path, exported):
    clone, words = Clone(tmp_path), ["--memory", "uniform,recent", "--data", exported]
    _, first = clone.run(*words)
    cached = {path: path.stat().st_ino for path in tmp_path.glob("out/cache/latents/*")}

    clone.edit("benchmarks/planning/presets.py", '"learning_rate": 1e-4', '"learning_rate": 2e-4')
    clone.edit("benchmarks/datasets/presets.py", '"data.rooms": 16', '"data.rooms": 12')
    for file in ("memops/testing.py", "memops/registry.py", "memops/__init__.py", "benchmarks/experiment/runner.py"):
        (tmp_path / file).write_text((tmp_path / file).read_text(encoding="utf-8") + "UNUSED = 1\n", encoding="utf-8")
    clone.edit("memops/operators/uniform.py", "self.select(state, index", "self.select(state, 0 * index")
    said, second = clone.run(*words)
    assert [name for name in second if second[name] != first[name]] == ["uniform"] and said.count("starting anew") == 1
    assert {path: path.stat().st_ino for path in tmp_path.glob("out/cache/latents/*")} == cached

    clone.edit("benchmarks/training/stage.py", "stride, job.model.seed)", "stride, job.model.seed + 1)")
    clone.edit("benchmarks/evaluation/makers/memory.py", "seed=job.seed", "seed=job.seed + 1")
    clone.edit("benchmarks/experiment/run_state.py", "seed=row.seed, checkpoint", "seed=row.seed + 1, checkpoint")
    said, third = clone.run(*words)
    assert all(reason in said for reason in ("training.seed: 0 → 1", "the code of its generation, training changed"))
    assert third["recent"] != second["recent"] and third == clone.run(*words, out="fresh")[1]


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A large package outside site-packages, whose files all import each other, and a plugin that uses it."""
    (package := tmp_path / "cloned").mkdir()
    (package / "__init__.py").write_text("from . import part0\nclass Base: pass\n")
    for number in range(150):
        (package / f"part{number}.py").write_text(f"def later():\n    from . import part{(number + 1) % 150}\n")
    source = "import memops, cloned\nclass Mine(memops.Teacher, cloned.Base): pass\n"
    (tmp_path / "uses_cloned.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield package
    for name in [name for name in sys.modules if "cloned" in name]:
        del sys.modules[name]


def test_a_cloned_library_is_never_parsed_and_an_edit_anywhere_in_it_is_seen(library, monkeypatch):
    parsed, parse = [], ast.parse
    monkeypatch.setattr(
        ast, "parse", lambda content, *rest, **more: parsed.append(content) or parse(content, *rest, **more)
    )
    from uses_cloned import Mine

    before = digests.Code(Mine).digest
    assert parsed and not any(b"part" in content and b"later" in content[:9] for content in parsed)
    (library / "part149.py").write_text("EDITED = 1")
    sources._library_digest.cache_clear()  # as in the next process
    assert digests.Code(Mine).digest != before


def test_a_name_of_memops_leads_to_the_file_that_defines_it_and_not_to_all(tmp_path, monkeypatch):
    (tmp_path / "prunes.py").write_text("import memops as m\ndef keep(c): return m.prune(c, 2)\n")
    monkeypatch.syspath_prepend(tmp_path)
    names = {"__name__": "__main__", "memops": memops}
    exec("def keep(c): return memops.prune(c, 2)", names)
    for function in (__import__("prunes").keep, names["keep"]):
        files = {path.relative_to(ROOT).as_posix() for path in digests.Code(function).files if sources.is_ours(path)}
        assert "memops/pruning/greedy.py" in files and "memops/rollout.py" not in files


def teacher_with(annotation, value):
    class Loading(memops.Teacher):
        Config = attrs.make_class("Config", {"store": attrs.field(default=None, type=annotation)}, frozen=True)

    name = registry().adopt("teacher", Loading)
    return lambda: parts.describe("teacher", Choice(name, {"store": value}))


@pytest.mark.parametrize(
    ("annotation", "named", "changed"),
    [
        (str, "w/a.bin", "w/a.bin"),
        (str, "w", "w/deep/a.pt"),
        (str, "w", "w/a.npy"),
        (tuple[str, ...], ["w/a.npy", "w/b.pt"], "w/b.pt"),
        (Path, "w", "w/table.csv"),
        (Path | None, "w", "w/a.pt"),
        (tuple[Path, ...], ["w/a.npy", "w"], "w/notes.txt"),
    ],
)
def test_a_file_that_a_setting_names_counts_by_its_content(annotation, named, changed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / changed).parent.mkdir(parents=True)
    describe, keys = teacher_with(annotation, named), []
    for content in (b"one", b"other", b"one"):
        (tmp_path / changed).write_bytes(content)
        keys.append(describe().key)
    assert keys[0] == keys[2] != keys[1]


def test_one_byte_of_a_large_file_counts_and_the_file_is_read_once(tmp_path, monkeypatch):
    path, reads, hashed = tmp_path / "w.safetensors", [], weights._hash
    monkeypatch.setattr(weights, "_hash", lambda path: reads.append(path) or hashed(path))
    content = bytearray(2**25)
    path.write_bytes(content)
    first, sampled = weights.weights_digest(path), weights.sampled_digest(path)
    weights._remembered_hash.cache_clear()  # as in the next process
    assert weights.weights_digest(path) == first and len(reads) == 1

    content[2**16 + 9] = 1
    (tmp_path / "new").write_bytes(content)
    (tmp_path / "new").replace(path)
    assert weights.weights_digest(path) != first and weights.sampled_digest(path) == sampled


def test_new_weights_under_the_same_hub_id_are_a_change_and_losing_the_network_is_not(tmp_path, monkeypatch):
    asked, newest = [], ["one"]

    def model_info(name, timeout):
        asked.append(name)
        return SimpleNamespace(sha=newest[0])

    monkeypatch.setattr("huggingface_hub.model_info", model_info)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    describe = teacher_with(str, "owner/name")
    before_download = describe()
    assert asked == []

    (refs := tmp_path / "models--owner--name/refs").mkdir(parents=True)
    (refs / "main").write_text("one")
    recorded = {"teacher": parts.with_downloads(before_download)}
    newest.clear()  # every request now fails
    assert not parts.changes(recorded, {"teacher": describe()})
    newest.append("two")
    assert parts.changes(recorded, {"teacher": describe()}).weights == ["teacher"]
    assert describe().key != recorded["teacher"].key


def test_one_copy_is_used_when_another_clone_is_on_the_path(tmp_path):
    """The plugin imports `benchmarks` by its plain name, and the registry through `memops.siblings`."""
    script = "from benchmarks.datasets.base import Dataset; from memops import harness\n"
    script += f"assert harness.Dataset is Dataset and harness.__file__.startswith({str(tmp_path)!r})"
    assert Clone(tmp_path).python("-c", script) == ""
