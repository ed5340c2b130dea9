"""The manual's tables are the stored results', and the command that stores them freezes, draws and resumes."""

import json
import re
import subprocess

import attrs
import numpy as np
import pytest
from filelock import FileLock
from helpers import ROOT, mind, sets
from scipy import stats

from benchmarks.experiment import row_runner, runner
from benchmarks.published import findings, pages, running, tables
from benchmarks.published.__main__ import LOCK, STORE, main
from benchmarks.published.sheet import Sheet
from benchmarks.published.store import Draw, Store, StoredRow
from benchmarks.published.studies import STUDIES

PLACES = re.compile(r"<!-- table .*?<!-- end -->", re.DOTALL)
STAND_IN = """
import json, pathlib, sys

flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
out = pathlib.Path(flags["--out"])
with (out.parent / "calls").open("a") as calls:
    print(flags["--memory"], flags["--set"], file=calls)
controls = ["frozen", "mean", "nearest", "warp", "codec"]
for name in flags["--memory"].split(",") + controls:
    if (out.parent / f"fails at {name}").exists():
        sys.exit(1)
    clips = [{"name": str(n), "frames": 1, "metrics": {"psnr": SCORE + n}} for n in range(5)]
    kind = "control" if name in controls else "memory"
    folder = out / "rows" / name / "seed-0"
    folder.mkdir(parents=True, exist_ok=True)
    row = {"name": name, "perspective": "1st", "seed": 0, "kind": kind, "clips": clips}
    (folder / "row.json").write_text(json.dumps(row))
"""


@pytest.fixture(scope="module")
def store():
    return Store.load(ROOT / STORE)


@pytest.mark.parametrize("page", pages.of(ROOT), ids=lambda page: page.name)
def test_each_table_is_what_the_stored_results_give(page, store):
    assert page.read_text(encoding="utf-8") == pages.filled(page, store), "run python -m benchmarks.published"


@pytest.mark.parametrize("page", ["README.md", "docs/results.md", "docs/findings.md"])
def test_no_table_of_scores_is_typed_by_hand(page):
    typed = PLACES.sub("", (ROOT / page).read_text(encoding="utf-8"))
    assert not re.findall(r"^\|.*\d\.\d.*", typed, re.MULTILINE)


def test_every_table_has_a_place():
    text = "".join(page.read_text(encoding="utf-8") for page in pages.of(ROOT))
    assert set(re.findall(r"<!-- table (\S+) -->", text)) == set(pages.TABLES)


def test_the_stored_rows_are_those_of_the_studies(store):
    planned = {(study.name, name, seed) for study in STUDIES.values() for name, seed in study.rows()}
    assert set(store.rows) == planned


@pytest.mark.usefixtures("with_controls")
@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_a_studys_flags_give_the_rows_that_it_expects(study, exported, tmp_path, monkeypatch):
    expected = [name for name, seed in study.rows() if seed == 0]
    planned = []

    def only_plan(plan):
        planned.extend(row.name for rows in row_runner.groups(plan) for row in rows)
        assert (plan.spec.world.seed == 1234) != study.on_footage
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "run", only_plan)
    few = sets(world__train_clips=1, world__test_clips=1)
    mind(*running.flags(study, expected, 0, 1234, exported), *few, "--out", tmp_path)
    assert planned == expected


def test_a_published_gap_is_scipys_paired_interval_over_the_raw_file(store):
    first = ("freedoom", 0)
    one_seed = Store(None, store.draw, {key: row for key, row in store.rows.items() if row.seed == 0})
    lines = [json.loads(line) for line in (ROOT / STORE).read_text(encoding="utf-8").splitlines()[1:]]
    clips = {row["name"]: row["scores"]["psnr"]["all"] for row in lines if (row["study"], row["seed"]) == first}
    low, high = stats.ttest_rel(clips["gim"], clips["warp"]).confidence_interval()
    (line,) = [line for line in tables.memories(one_seed, "freedoom").splitlines() if line.startswith("| `gim` ")]
    assert f"[{low:.2f}, {high:.2f}]".replace("-", "−") in line


def test_the_leads_that_the_findings_put_in_words_have_intervals_that_exclude_zero(store):
    suite, loops = Sheet.of(store, "suite"), Sheet.of(store, "loops")
    overall = suite.comparison()
    assert [name for name in overall.rivals if overall.beats(name, "warp")] == ["survey"]
    assert not suite.comparison("psnr").beats("survey", "warp")
    for other in ("gim", "framepack", "ssm"):
        assert overall.beats("context-as-memory", other) and loops.comparison().beats("context-as-memory", other)
    for other in ("window", "sink", "rolling-sink", "infinity-rope", "deep-forcing"):
        assert overall.beats("policy:uniform", f"policy:{other}")
    beats_warp = {task for task in suite.tasks if suite.comparison(task=task).beats("survey", "warp")}
    assert beats_warp == {"walls", "parallax", "change"}
    assert Sheet.of(store, "learned-codec").comparison().beats("warp", "survey")
    assert not Sheet.of(store, "freedoom").comparison().beats("survey", "warp")
    for name in ("context-as-memory", "sweep", "policy:camera", "survey"):
        assert loops.comparison().beats(name, "warp")
    assert all(loops.comparison().beats(name, "survey") for name in ("context-as-memory", "sweep"))


def test_what_the_findings_say_of_budgets_holds(store):
    small, large = (Sheet.of(store, study).means() for study in ("budget-2", "budget-8"))
    for name in ("window", "sink", "rolling-sink", "infinity-rope", "deep-forcing"):
        assert large[f"policy:{name}"].mean - small[f"policy:{name}"].mean < 0.4
    for name in ("uniform", "loci"):
        assert small["policy:memory"].low > large[f"policy:{name}"].high


def made_up(gap, seeds=1):
    """A store in which `gim` is `gap` above `ssm`, give or take 0.5 in each clip."""
    noise = np.tile([0.5, -0.5], 8)
    rows = [
        StoredRow(
            study="suite",
            name=name,
            seed=seed,
            kind="memory",
            uses_depth=False,
            cost=None,
            scores={"task_psnr": {"room": list(15 + np.arange(16.0) + offset)}},
        )
        for name, offset in (("gim", gap + noise), ("ssm", 0))
        for seed in range(seeds)
    ]
    return Store(None, Draw("0" * 40, "a CPU"), {row.key: row for row in rows})


@pytest.mark.parametrize(("gap", "answer"), [(0.3, "Yes"), (0.25, "Within the noise"), (-0.3, "The opposite")])
def test_a_finding_claims_only_what_its_interval_supports(gap, answer):
    # Student's interval reaches 2.131 × 0.516 / 4 = 0.275 to each side.
    store = made_up(gap)
    assert f"| GIM beats the SSM | PSNR 13.40, 11.96 | {answer} |" in findings.papers_claims(store)
    assert ("| `gim` | `ssm` |" in findings.choices(store, "memory")) == (answer == "Within the noise")


def test_a_table_says_whether_its_intervals_cover_seeds():
    assert "not of the training seed" in tables.headline(made_up(1))
    assert "3 training seeds" in tables.headline(made_up(1, seeds=3))


def test_a_finding_covers_seeds_if_each_of_its_trained_rows_has_several(store):
    answers = {line.split(" | ")[0]: line.split(" | ")[-1] for line in findings.what_matters(store).splitlines()}
    assert answers["| Does `survey` beat `warp` on the suite?"] == "yes |"
    assert answers["| Does the policy `sink` beat `window`?"] == "no |"


@attrs.frozen
class Clone:
    """A repository whose harness is a stand-in, which gives each row a mean of `score` + 2."""

    path: object

    def git(self, *words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", "-C", self.path, *identity, *words], text=True).strip()

    def edit(self, score):
        (self.path / "benchmarks/mind/__main__.py").write_text(STAND_IN.replace("SCORE", str(score)))

    def publish(self, *flags):
        return main(["--study", "learned-codec", "--out", str(self.path / "runs"), *flags], self.path)

    @property
    def runs(self):
        return self.path / "runs" / self.git("rev-parse", "HEAD")[:8]


@pytest.fixture
def clone(tmp_path, monkeypatch):
    study = STUDIES["learned-codec"]
    one_seed = attrs.evolve(study, memories=dict.fromkeys(study.memories, 1), minutes=2.5)
    monkeypatch.setitem(STUDIES, study.name, one_seed)
    for folder in ("memops", "backbones", "teachers", "benchmarks/mind", "docs"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "__init__.py").touch()
    (tmp_path / ".gitignore").write_text("__pycache__\n")
    (tmp_path / "README.md").write_text("Mine.\n<!-- table learned-codec -->\nold\n<!-- end -->\nMine too.\n")
    clone = Clone(tmp_path)
    clone.edit(score=20)
    clone.git("init", "-q")
    clone.git("add", ".")
    clone.git("commit", "-q", "-m", "Freeze")
    return clone


def test_a_stopped_run_goes_on_from_the_stored_rows_with_the_frozen_code(clone, capsys):
    clone.runs.mkdir(parents=True)
    (clone.runs / "fails at survey").touch()
    assert clone.publish("--draw", "--cores", "1") == 1
    assert "The rest take about 9 minutes" in capsys.readouterr().err

    # The machine is lost, and the source moves on.
    (clone.runs / "fails at survey").unlink()
    (clone.runs / "learned-codec").rename(clone.runs / "lost")
    clone.edit(score=30)
    assert clone.publish() == 0

    seed = int(clone.git("rev-parse", "HEAD")[:8], 16)
    calls = (clone.runs / "calls").read_text().splitlines()
    assert calls == [f"gim,context-as-memory,survey world.seed={seed}", f"survey world.seed={seed}"]
    page = (clone.path / "README.md").read_text(encoding="utf-8")
    assert page.startswith("Mine.\n") and page.endswith("Mine too.\n") and "old" not in page
    assert "| `gim` | 22.00 [20.04, 23.96] |" in page and "| `survey` | 22.00 " in page


def test_controls_that_a_stop_left_out_are_made(clone):
    clone.runs.mkdir(parents=True)
    (clone.runs / "fails at warp").touch()
    assert clone.publish("--draw") == 1
    (clone.runs / "fails at warp").unlink()
    assert clone.publish() == 0
    assert ("learned-codec", "warp", 0) in Store.load(clone.path / STORE).rows


@pytest.mark.parametrize(("score", "status"), [(20.04, 0), (20.06, 1)])
def test_a_row_run_again_with_todays_code_must_give_its_score(clone, score, status):
    assert clone.publish("--draw") == 0
    stored = (clone.path / STORE).read_bytes()
    clone.edit(score)
    assert clone.publish("--again", "gim") == status
    assert (clone.path / STORE).read_bytes() == stored


def test_a_draw_needs_committed_source_and_keeps_the_results_otherwise(clone, capsys):
    assert clone.publish("--draw") == 0
    stored = (clone.path / STORE).read_bytes()
    clone.edit(score=30)
    assert clone.publish("--draw") == 2
    assert "not committed" in capsys.readouterr().err
    assert (clone.path / STORE).read_bytes() == stored


@pytest.mark.parametrize(("flags", "status"), [([], 2), (["--draw"], 2), (["--write-only"], 0)])
def test_a_second_command_cannot_write_over_the_rows_of_the_first(clone, flags, status):
    assert clone.publish("--draw") == 0
    stored = (clone.path / STORE).read_bytes()
    with FileLock(clone.path / LOCK):
        assert clone.publish(*flags) == status
    assert (clone.path / STORE).read_bytes() == stored


def test_a_cut_file_of_results_is_refused(clone, capsys):
    assert clone.publish("--draw") == 0
    (clone.path / STORE).write_bytes((clone.path / STORE).read_bytes()[:-40])
    assert clone.publish() == 2
    assert "results.jsonl: not whole results" in capsys.readouterr().err
