"""The manual's samples run, its commands are real, and it names all that is public."""

import re
import shlex
import shutil

import attrs
import numpy as np
import pytest
from helpers import BRIEF, DATA, ROOT, mind, numbered, sets, shared, walk

import memops
from benchmarks.datasets import video
from benchmarks.datasets.records import read_records
from benchmarks.mind import cli
from benchmarks.planning.request import Request
from benchmarks.planning.resolver import open_dataset, resolve
from memops.registry import registry

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL)


def commands(text):
    return [shlex.split(line, comments=True) for line in re.findall(r"benchmarks\.mind (.*)", text.replace("\\\n", ""))]


def follow(page, folder, monkeypatch):
    """Runs are cut to a few steps and frames."""
    monkeypatch.chdir(folder)
    names = {"__name__": "sample"}
    for language, text in blocks(page):
        if language == "python":
            if named := re.match(r"# (\w+\.py)\n", text):
                (folder / named[1]).write_text(text)
            exec(text, names)
        for words in commands(text) if language == "sh" else ():
            is_run = words[0] not in cli.COMMANDS or words[0] == "check"
            assert mind(*words, *([*BRIEF, "--horizon", 4] if is_run else [])) == 0
    return names


@pytest.mark.parametrize("page", ["plugins.md", "own-model.md", "harness.md"])
def test_the_samples_run(page, tmp_path, monkeypatch):
    assert "memops" in follow(page, tmp_path, monkeypatch)


def test_each_of_the_readmes_three_ways_in_reaches_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = [text for language, text in blocks("README.md") if language == "python"]
    runs = [words for language, text in blocks("README.md") if language == "sh" for words in commands(text)]
    rows = {"facing": "memory", "policy:first-and-newest": "policy", "mine": "model"}
    for source, words, (name, kind) in zip(files, runs, rows.items(), strict=True):
        (tmp_path / re.match(r"# (\w+\.py)\n", source)[1]).write_text(source)
        shorter = sets(world__test_clips=1) if kind == "model" else BRIEF
        assert mind(*words, *shorter, "--out", kind) == 0
        assert memops.harness.load_results(kind).row(name).kind == kind
        assert name in (tmp_path / kind / "report.html").read_text(encoding="utf-8")


def test_the_tutorial_goes_from_a_first_run_to_a_papers_table(tmp_path, monkeypatch):
    follow("tutorial.md", tmp_path, monkeypatch)
    table = (tmp_path / "runs/first/tables.tex").read_text(encoding="utf-8")
    assert "closest (2)" in table and "context-as-memory (2)" in table


def test_every_flag_has_a_help_text_for_the_site_to_show():
    flags = [(command, action) for command in cli.COMMANDS for action in cli.parser(command)._actions]
    assert [(command, action.dest) for command, action in flags if not action.help] == []


@pytest.mark.parametrize("real", [False, True])
def test_footage_goes_from_import_to_a_report(real, tmp_path, monkeypatch):
    if real:
        shutil.copytree(shared("data/office"), tmp_path / "office")
    else:
        video.write(tmp_path / "office/video.mp4", numbered(18), 24)
        np.savetxt(tmp_path / "office/poses.txt", walk(18).c2w.reshape(-1, 16))
        np.savetxt(tmp_path / "office/K.txt", [[24, 0, 24], [0, 24, 16], [0, 0, 1]])
    follow("footage.md", tmp_path, monkeypatch)
    assert "sweep" in (tmp_path / "runs/office/report.html").read_text(encoding="utf-8")


def test_every_command_parses_and_has_real_settings():
    found = [words for page in PAGES for language, text in blocks(page) if language == "sh" for words in commands(text)]
    assert len(found) > 15
    for words in found:
        args = cli.parser(words.pop(0) if words[0] in cli.COMMANDS else "run").parse_args(words)
        if not getattr(args, "plugin", None):
            request = Request.of(
                {name: value for name, value in vars(args).items() if name in attrs.fields_dict(Request)}
            )
            changes = request.changes()
            built_in = request.data if request.data in registry().entries["dataset"] else None
            resolve(request.preset or "cpu", changes, data=open_dataset(built_in, changes, None))


def test_the_sample_action_json_is_read(tmp_path):
    (tmp_path / "action.json").write_text(dict(blocks("reference.md"))["json"])
    cameras = read_records(tmp_path / "action.json", "1st", [1, 1, 1, 1]).cameras
    assert cameras.relative_to(cameras.take([0])).positions[0, 1].tolist() == pytest.approx([0, 0, 0.2])


def test_the_manual_names_all_that_is_public_and_its_links_lead_somewhere():
    manual = "\n".join(path.read_text(encoding="utf-8") for path in PAGES.values())
    manual += "".join(cli.parser(name).format_help() for name in cli.COMMANDS)
    pinned = (DATA / "api.txt").read_text()
    names = {*memops.__all__, *re.findall(r"--[a-z-]+", pinned), *re.findall(r"--set \w+\.(\w+)", pinned)}
    assert [name for name in names if not re.search(rf"(?<![\w-]){name}\b", manual)] == []
    for path in PAGES.values():
        for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", path.read_text(encoding="utf-8")):
            linked = path.parent / (target or path.name)
            assert linked.exists()
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
