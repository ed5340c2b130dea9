"""`--policy` from end to end, on the starter: rows, costs, resuming, staleness, skipping and `--vary`."""

import re
import shutil

import lean
import pytest
import torch
from helpers import ROOT, errors, mind, outcome, results, rows, sets

from memops import CausalModel, CausalRollout

WORLD = sets(world__test_clips=3, world__context=12, world__future=6)
BRIEF = ["--data", "room", "--metrics", "psnr", *WORLD]
LATENT_TOKENS = 24
NEWEST = """
import memops

class Newest(memops.MemoryOperator):
    def read(self, state, target, embed, generator):
        return self.select(state, slice(-{count}, None), embed)

class Random(memops.CachePolicy):
    archive = 8

    def choose(self, past):
        import torch
        return past.latents[torch.randperm(len(past), generator=past.generator())[: {count}]]

@memops.hookimpl
def memops_operators():
    return {{"newest": Newest}}

@memops.hookimpl
def memops_policies():
    return {{"random": Random}}
"""


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A finished run. Copy it before running in it."""
    out = tmp_path_factory.mktemp("policies") / "out"
    with lean.with_extras("controls"):
        assert mind("--policy", "full,window,camera,memflow", "--swapped", "--out", out, *BRIEF) == 0
    return out


@pytest.fixture
def steps(monkeypatch):
    """The name of the policy behind each generated block. Set `fail_at` to interrupt the run at that block."""

    class Steps(list):
        fail_at = None

    names, step = Steps(), CausalRollout.step

    def counted(rollout, *arguments):
        if len(names) == names.fail_at:
            raise KeyboardInterrupt
        names.append(type(rollout.cache.policy).__name__)
        return step(rollout, *arguments)

    monkeypatch.setattr(CausalRollout, "step", counted)
    return names


def test_rows_have_their_kind_intervals_and_controls(first):
    found = rows(first)
    assert [name for name, row in found.items() if row["kind"] == "policy"] == [
        f"policy:{name}" for name in ("full", "window", "camera")
    ]
    assert {"warp", "nearest", "frozen", "policy:camera (another clip's memory)"} <= set(found)
    assert found["policy:camera"]["clips"] != found["policy:camera (another clip's memory)"]["clips"]
    assert found["policy:camera"]["provenance"]["causal model"] == found["policy:full"]["provenance"]["causal model"]


def test_a_policy_that_needs_text_is_skipped_with_the_reason(first):
    reason = "policy:memflow is skipped: it needs a caption, and starter:causal reads none."
    assert reason in results(first)["notes"]
    assert reason in (first / "report.html").read_text(encoding="utf-8")


def test_costs_are_one_videos_tokens_and_bytes(first):
    full, window, camera = (rows(first)[f"policy:{name}"]["cost"] for name in ("full", "window", "camera"))
    latent = CausalModel.from_pretrained("starter:causal").latent_bytes(torch.float32)
    assert (full["tokens"], full["device_bytes"], full["host_bytes"]) == (16 * LATENT_TOKENS, 18 * latent, 0)
    assert (window["tokens"], window["device_bytes"], window["host_bytes"]) == (4 * LATENT_TOKENS, 6 * latent, 0)
    assert window["budget"] == camera["budget"] == camera["tokens"] == 4 * LATENT_TOKENS and "budget" not in full
    assert camera["device_bytes"] == 6 * latent and 12 * latent <= camera["host_bytes"] < 17 * latent
    page = (first / "report.html").read_text(encoding="utf-8")
    assert "On the device" in page and "On the host" in page


def test_the_report_knows_what_each_block_attended_to(first):
    for kept in rows(first)["policy:window"]["kept"].values():
        assert kept == [list(range(start - 4, start)) for start in (12, 14, 16)]


def test_a_finished_row_is_not_made_again_and_a_new_one_joins_it(first, tmp_path, steps):
    out = shutil.copytree(first, tmp_path / "out")
    assert mind("--policy", "window,sink:sink=2", "--out", out, *BRIEF) == 0
    assert set(steps) == {"Sink"}
    assert {"policy:full", "policy:window", "policy:sink [sink=2]"} <= set(rows(out))


def test_an_interrupted_row_resumes_within_a_clip_and_ends_the_same(first, tmp_path, steps):
    out = shutil.copytree(first, tmp_path / "out")
    for folder in out.glob("rows/*camera*"):
        shutil.rmtree(folder)
    command = ["--policy", "camera", "--swapped", "--out", out, *BRIEF]
    steps.fail_at = 5  # after the first clip, and two blocks of the batch of the others
    assert mind(*command) != 0
    steps.fail_at = None
    assert mind(*command) == 0
    assert len(steps) == 2 * 2 * 3  # the row and its swapped twin, two batches each, and no block twice
    assert outcome(out) == outcome(first)


def test_an_edit_makes_stale_the_policy_and_the_row_that_uses_the_memory(first, tmp_path, steps):
    out, plugin = shutil.copytree(first, tmp_path / "out"), tmp_path / "mine.py"
    for count in (2, 3):
        plugin.write_text(NEWEST.format(count=count))
        steps.clear()
        assert mind("--plugin", plugin, "--policy", "window,random,memory:name=newest", "--out", out, *BRIEF) == 0
        assert set(steps) == {"Random", "Memory"}
        tokens = [rows(out)[name]["cost"]["tokens"] for name in ("policy:random", "policy:memory [name=newest]")]
        assert tokens == [count * LATENT_TOKENS] * 2


def test_a_clips_random_choices_do_not_depend_on_its_batch(first, tmp_path):
    (plugin := tmp_path / "mine.py").write_text(NEWEST.format(count=3))
    kept = []
    for batch in (1, 2):
        out = shutil.copytree(first, tmp_path / str(batch))
        assert mind("--plugin", plugin, "--policy", "random", "--out", out, *BRIEF, *sets(run__batch=batch)) == 0
        kept.append(rows(out)["policy:random"]["kept"])
    assert kept[0] == kept[1] and len(kept[0]) == 3


def test_other_weights_make_a_row_stale(first, tmp_path, steps):
    out, model = shutil.copytree(first, tmp_path / "out"), CausalModel.from_pretrained("starter:causal")
    next(model.backbone.parameters()).data.mul_(0.5)
    model.save_pretrained(tmp_path / "halved")
    assert mind("--policy", "window", "--checkpoint", tmp_path / "halved", "--out", out, *BRIEF) == 0
    assert set(steps) == {"Window"}
    assert [name for name, row in rows(out).items() if row["kind"] == "policy"] == ["policy:window"]


def test_the_budget_can_be_varied(tmp_path):
    assert mind("--policy", "window", "--vary", "model.memory_frames=2,6", "--out", tmp_path, *BRIEF) == 0
    varied = [row for row in results(tmp_path)["rows"] if row["kind"] == "policy"]
    assert [(row["varied"]["value"], row["cost"]["tokens"]) for row in varied] == [(2, 48), (6, 144)]


@pytest.mark.parametrize(
    ("policy", "fault"),
    [
        ("windw", "unknown policy 'windw'. Did you mean 'window'?"),
        ("sink:budget=9", "all policies share one budget"),
        ("sink:sink=9", "exceed the budget of 4"),
        ("memory:name=gim", "the memory gim has weights"),
        ("memory:name=nothing", "unknown memory 'nothing'"),
    ],
)
def test_a_bad_request_is_named_before_any_work(policy, fault, tmp_path, capsys):
    assert mind("--policy", policy, "--out", tmp_path / "out", *BRIEF, *sets(world__train_clips=1)) != 0
    assert fault in " ".join(errors(capsys))
    assert not (tmp_path / "out/rows").exists()


@pytest.mark.filterwarnings("ignore:.*never attends")
def test_the_check_command_tries_a_users_policy(tmp_path, capsys):
    command = ["check", "--plugin", plugin := tmp_path / "mine.py", "--policy", "random", "--out", tmp_path / "out"]
    plugin.write_text(NEWEST.format(count=3))
    assert mind(*command, *BRIEF) == 0
    plugin.write_text(NEWEST.format(count=3).replace(", generator=past.generator()", ""))
    assert mind(*command, *BRIEF) != 0
    assert "two equal runs differ" in capsys.readouterr().err


def test_the_guide_builds_a_policy_in_under_fifteen_lines_that_beats_the_window(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide = (ROOT / "docs/policies.md").read_text(encoding="utf-8")
    samples = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    assert sum(bool(line) for line in samples[0].splitlines()) < 15
    (tmp_path / "facing.py").write_text(samples[0])
    names = {"__name__": "sample"}
    for sample in samples:
        exec(sample, names)
    command = re.search(r"benchmarks\.mind (--plugin .*)", guide)[1].split()
    assert mind(*command, "--metrics", "psnr", *sets(world__test_clips=2)) == 0
    found = rows(tmp_path / "runs/facing")
    assert found["policy:facing"]["metrics"]["psnr"] > found["policy:window"]["metrics"]["psnr"] + 2


def test_a_setting_that_no_policys_model_would_take_is_refused(tmp_path, capsys):
    assert mind("--policy", "window", "--set", "sampler.guidance=2", "--out", tmp_path) == 2
    assert "sampler.guidance is for memories' models" in errors(capsys)[0]


def test_a_policy_takes_the_denoising_steps_that_the_user_or_the_data_chooses(tmp_path, monkeypatch):
    taken, step = set(), CausalRollout.step

    def counted(rollout, *args, **options):
        latents = step(rollout, *args, **options)
        taken.add(len(rollout.estimates))
        return latents

    monkeypatch.setattr(CausalRollout, "step", counted)
    loops = ["--data", "loops", *sets(world__test_clips=1, data__frames=41, data__returns="back")]
    for flags, steps in ((BRIEF, 1), ([*BRIEF, *sets(sampler__steps=3)], 3), (loops, 8)):
        taken.clear()
        assert mind("--policy", "window", *flags, "--out", tmp_path / str(steps)) == 0
        assert taken == {steps}
