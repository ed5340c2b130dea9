"""The harness from Python: plugins of every kind, sweeps of a setting, and what training shows."""

import json
import runpy
import shutil
import sys
from types import MappingProxyType

import attrs
import lean
import numpy as np
import pytest
import torch
from helpers import BRIEF, DATA, QUICK, ROOT, TINY, errors, mind, results, rows, sets

import memops
from benchmarks.datasets.worlds.clips import RoomWorld
from benchmarks.mind import cli
from benchmarks.planning import presets
from benchmarks.planning.plan import make_plan
from benchmarks.planning.request import Request
from benchmarks.training.config import TrainConfig
from memops import MemopsError, harness
from memops.files import migrations
from memops.model import ModelConfig
from memops.registry import registry

SMALL = {"metrics": "psnr", "settings": TINY}


def test_every_flag_is_a_keyword():
    assert set(vars(cli.parser("run").parse_args([]))) <= set(attrs.fields_dict(Request))
    with pytest.raises(MemopsError, match="Did you mean 'steps'"):
        harness.run(step=1)


def test_a_data_sets_default_for_one_memory_is_that_memorys_alone_and_gives_way_to_the_user():
    class Wide(RoomWorld):
        defaults = MappingProxyType({"cpu": {"memory gim.keep": 3, "memory worldplay.radius": 5.0}})

    memories = ["worldplay", "context-as-memory", "worldplay:radius=6"]
    plan = make_plan(Request.of({"memory": memories, "data": Wide, "settings": TINY}))
    radii = {row.name: row.memory.config["radius"] for row in plan.rows}
    assert radii == {"worldplay": 5, "context-as-memory": 8, "worldplay [radius=6.0]": 6}


def plan_with_defaults(given):
    class Own(RoomWorld):
        defaults = MappingProxyType(given)

    return make_plan(Request.of({"memory": "worldplay", "data": Own, "settings": TINY}))


def test_a_data_sets_default_finds_its_memory_in_any_case(capsys):
    plan = plan_with_defaults({"*": {"memory worldplay.radius": 4.0}, "cpu": {"memory WorldPlay.radius": 5.0}})
    assert plan.rows[0].memory.config["radius"] == 5
    assert "warning" not in capsys.readouterr().err


def test_a_data_sets_default_for_an_unknown_memory_gives_a_warning(capsys):
    plan_with_defaults({"cpu": {"memory worldpaly.radius": 5.0}})
    assert "unknown memory 'worldpaly' are unused. Did you mean 'worldplay'?" in capsys.readouterr().err


def test_a_data_sets_defaults_for_an_unknown_preset_are_refused():
    with pytest.raises(MemopsError, match=r"'cpu_long', which is no preset\. Did you mean 'cpu-long'"):
        plan_with_defaults({"cpu_long": {"train.recolour": True}})


def test_python_gives_the_commands_scores_as_a_table_and_leaves_torch_as_it_was(tmp_path, capsys):
    state = torch.get_rng_state()
    found = harness.run(
        memory=["uniform", "recent"], steps=2, metrics="mse,psnr,ssim", settings=TINY, out=tmp_path / "a"
    )
    assert torch.equal(state, torch.get_rng_state()) and capsys.readouterr().out == ""
    assert mind("--memory", "uniform,recent", *QUICK, "--out", tmp_path / "b") == 0
    assert [row.name for row in found.rows][:2] == ["uniform", "recent"]
    assert {row.name: row.metrics for row in found.rows} == {
        name: row["metrics"] for name, row in rows(tmp_path / "b").items()
    }
    score = f"{found.rows[0].metrics['psnr']:.2f}"
    assert score in str(found) and score in found._repr_html_() and "revisit" in str(found)
    assert harness.load_results(tmp_path / "a").rows[0].clips == found.rows[0].clips


@pytest.mark.usefixtures("with_controls")
def test_the_released_settings_give_the_released_scores(tmp_path, monkeypatch):
    """`scores-0.1.0.json` has what version 0.1.0 gave for this run. Never write it again."""
    then = {"sampler": {"steps": 4}, "train": {"replay": 0.5}}
    earlier = {"model": ModelConfig, "train": TrainConfig, "backbone wan": registry().find("backbone", "wan").Config}
    earlier |= {f"memory {name}": registry().find("operator", name).Config for name in memops.list_operators()}
    earlier = {section: migrations.earlier_values(cls) for section, cls in earlier.items()}
    monkeypatch.setitem(presets.PRESETS, "cpu", presets.overlaid(presets.PRESETS["cpu"], earlier, then))
    released = json.loads((DATA / "scores-0.1.0.json").read_text())
    memories = ["gim", "context-as-memory", "framepack", "ssm", "sweep", "uniform", "recent"]
    world = {"train_clips": 6, "test_clips": 3, "context": 20, "future": 8}
    found = harness.run(
        memories,
        steps=12,
        swapped=True,
        metrics="mse,psnr,ssim",
        settings={"world": world, "monitor.clips": 0},
        out=tmp_path,
    )
    found.rows.remove(found.row("warp"))  # a later control
    assert {row.name for row in found.rows} == set(released)
    for row in found.rows:
        assert row.metrics == pytest.approx({key: released[row.name][key] for key in row.metrics}, rel=1e-3, abs=1e-4)
    for name in memories:  # so short a training gains less from its context than the tolerance above
        swapped = f"{name} (another clip's memory)"
        gain = found.row(name).metrics["psnr"] - found.row(swapped).metrics["psnr"]
        assert gain == pytest.approx(released[name]["psnr"] - released[swapped]["psnr"], rel=0.5)


@pytest.mark.usefixtures("with_controls")
def test_the_example_gets_a_table_of_its_own_memory_data_set_and_metric(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["own_benchmark.py", "3"])
    found = runpy.run_path(str(ROOT / "examples/own_benchmark.py"), run_name="__main__")["results"]
    assert found.row("facing").metrics["colour-error"] > 0 and found.row("nearest").metrics["colour-error"] < 1
    assert "Colour error ↓" in capsys.readouterr().out
    for name in ("tables.md", "tables.tex", "tables.csv", "report.html"):
        assert "Colour error" in (found.folder / name).read_text(encoding="utf-8")
    assert mind("report", found.folder, "--out", "again") == 0  # without the plugin
    assert "Colour error ↓" in capsys.readouterr().out


def test_data_sets_and_metrics_register_through_hooks(tmp_path):
    source = (ROOT / "examples/own_benchmark.py").read_text().partition("if __name__")[0]
    source += "@memops.hookimpl\ndef memops_datasets(): return {'ring': Ring}\n"
    source += "@memops.hookimpl\ndef memops_metrics(): return {'colour': ColourError}\n"
    (tmp_path / "mine.py").write_text(source)
    words = ["--plugin", tmp_path / "mine.py", "--data", "ring", *QUICK, "--metrics", "colour", "--memory", "recent"]
    assert mind(*words, "--out", tmp_path) == 0
    assert results(tmp_path)["protocol"]["data"] == "ring" and list(rows(tmp_path)["recent"]["metrics"]) == ["colour"]


def test_a_folder_wins_over_a_data_set_of_its_name(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert harness.load_clips("room", settings=TINY)[0].folder is None
    (tmp_path / "room").symlink_to(exported)
    assert harness.load_clips("room")[0].folder is not None
    with pytest.raises(MemopsError, match=r"no such folder or data set\. Did you mean 'room'"):
        harness.load_clips("rooms")


def test_a_run_whose_folder_is_named_for_its_data_set_goes_on(tmp_path, monkeypatch, trainings):
    monkeypatch.chdir(tmp_path)
    for memory in ("recent", "sink"):
        harness.run(memory, data="room", steps=1, out="room", **SMALL)
    assert trainings == ["recent", "sink"]


def test_a_trained_model_scores_as_in_a_run_which_goes_on_from_its_training(tmp_path, trainings):
    model = harness.train("ssm", steps=2, out=tmp_path, **SMALL)
    evaluated = harness.evaluate(model, **SMALL)
    assert evaluated.rows[0].clips == harness.run("ssm", steps=2, out=tmp_path, **SMALL).rows[0].clips
    assert trainings == ["ssm"] and evaluated.folder is None


def test_a_memory_instance_brings_its_settings_and_weights(tmp_path):
    memory = memops.create_operator("sweep", width=64, latent_shape=(3, 16, 24), budget=96, views=2)
    memory.depth_prior.data += 5
    model = harness.train(memory, steps=0, out=tmp_path, **SMALL)
    assert model.memory.config.views == 2 and (model.memory.depth_prior == 5).all()
    narrow = memops.create_operator("sweep", width=32, latent_shape=(3, 16, 24), budget=96)
    with pytest.raises(MemopsError, match=r"must be built with \{'width': 64"):
        harness.train(narrow, steps=0, out=tmp_path, **SMALL)


def test_any_function_is_scored_and_cannot_read_the_future(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth = {clip.name: list(clip.pixels(None, clip.mark)) for clip in harness.load_clips(settings=TINY)}
    exact = harness.evaluate(lambda clip: np.stack(truth[clip.name]), name="exact", **SMALL)
    assert exact.row("exact").metrics["psnr"] == 100 and "train" not in exact.protocol and not list(tmp_path.iterdir())

    def still(clip):
        return [clip.context()[-1]] * (len(clip) - clip.mark)

    found = harness.evaluate(still, **SMALL)
    assert found.row("still").metrics["psnr"] == pytest.approx(found.row("frozen").metrics["psnr"], abs=0.05)
    faulty = {
        "only the 10 frames before the mark": lambda clip: clip.pixels(None, clip.mark),
        "each of the 4 cameras from the mark on, not 3": lambda clip: still(clip)[1:],
        "must be uint8": lambda clip: [frame / 255 for frame in still(clip)],
    }
    for cause, function in faulty.items():
        with pytest.raises(MemopsError, match=cause):
            harness.evaluate(function, **SMALL)


@pytest.mark.usefixtures("with_controls")
def test_vary_gives_one_table_and_a_curve_and_the_same_from_report(tmp_path):
    words = ["--memory", "uniform,recent", *QUICK]
    assert mind(*words, "--vary", "model.memory_frames=2,4", "--out", tmp_path / "all") == 0
    for frames in (2, 4):
        assert mind(*words, *sets(model__memory_frames=frames), "--out", tmp_path / str(frames)) == 0
    assert mind("report", tmp_path / "2", tmp_path / "4", "--vary", "model.memory_frames", "--out", tmp_path / "r") == 0
    varied, merged = rows(tmp_path / "all"), rows(tmp_path / "r")
    names = {f"{memory} @ model.memory_frames={n}" for memory in ("uniform", "recent") for n in (2, 4)}
    assert set(varied) == names | {"frozen", "mean", "nearest", "warp", "codec"}
    assert {name: row["metrics"] for name, row in varied.items()} == {
        name: row["metrics"] for name, row in merged.items()
    }
    assert [varied[f"recent @ model.memory_frames={n}"]["cost"]["tokens"] for n in (2, 4)] == [48, 96]
    with lean.with_extras("charts"):
        assert mind("report", tmp_path / "all") == 0
    for out in ("all", "r"):
        assert 'alt="PSNR against model.memory_frames"' in (tmp_path / out / "report.html").read_text(encoding="utf-8")
    assert mind("report", tmp_path / "2", tmp_path / "4", "--vary", "train.batch", "--out", tmp_path / "no") == 2


@pytest.mark.parametrize(
    ("vary", "trained", "names"),
    [
        ("sampler.steps=1,2", ["gim", "recent"], ["gim @ sampler.steps=1", "recent @ sampler.steps=2"]),
        ("objective.weight=0.05,1", ["gim", "recent", "gim"], ["gim @ objective.weight=1.0", "recent"]),
        ("world.context=6,8", ["gim", "recent"] * 2, ["gim @ world.context=6", "frozen @ world.context=8"]),
    ],
)
def test_vary_trains_only_what_the_setting_reaches(vary, trained, names, tmp_path, trainings):
    found = harness.run("gim,recent", steps=2, vary=vary, out=tmp_path, **SMALL)
    assert trainings == trained and all(found.row(name) for name in names)
    assert len({row.metrics["psnr"] for row in found.rows if row.name.startswith("gim")}) == 2


def test_a_bad_value_of_vary_is_found_before_any_training(tmp_path, capsys):
    assert mind(*QUICK, "--vary", "backbone=wan,wam", "--out", tmp_path / "out") == 2
    assert "unknown backbone 'wam'" in errors(capsys)[0] and not (tmp_path / "out").exists()


def test_a_memory_without_weights_is_tried_on_anothers_backbone(tmp_path, capsys):
    assert mind("--memory", "uniform", *QUICK, "--out", tmp_path / "a") == 0
    words = [
        "--checkpoint",
        tmp_path / "a/rows/uniform/seed-0/checkpoint",
        *BRIEF,
        "--steps",
        0,
        "--out",
        tmp_path / "b",
    ]
    assert mind(*words, "--memory", "uniform,recent") == 0
    found = rows(tmp_path / "b")
    assert found["uniform"]["metrics"] == rows(tmp_path / "a")["uniform"]["metrics"]
    assert found["recent [on uniform's backbone]"]["kept"]["not-mind-mem-test-0000"][0] == [6, 7, 8, 9]
    assert mind(*words, "--memory", "gim") == 2 and "gim has weights of its own" in errors(capsys)[0]


@pytest.mark.usefixtures("with_charts")
def test_training_shows_its_losses_and_validation_and_changes_no_weight(tmp_path, capsys, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {"MODE": "offline", "SILENT": "true", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    watched = [*sets(monitor__clips=2, monitor__times=2), "--log", "tensorboard", "--log", "wandb"]
    assert mind(*QUICK, "--steps", 4, *watched, "--out", tmp_path / "a") == 0
    row = rows(tmp_path / "a")["gim"]
    assert f"geometry {row['curve'][-1]['geometry']:.3g}, validation" in capsys.readouterr().err
    samples = list(tmp_path.glob("a/rows/gim/seed-0/validation/step-[24]/*.mp4"))
    assert len(samples) == 4 and all("validation" in path.name for path in samples)

    events = EventAccumulator(str(tmp_path / "a/logs/gim-seed-0")).Reload()
    assert [event.value for event in events.Scalars("loss/flow")] == pytest.approx([p["flow"] for p in row["curve"]])
    logged = [(event.step, pytest.approx(event.value)) for event in events.Scalars("validation/psnr")]
    assert [(point["step"], point["psnr"]) for point in row["validation"]] == logged and events.Tags()["images"]
    assert b"validation/psnr" in next(tmp_path.glob("a/wandb/offline-run-*/*.wandb")).read_bytes()
    page = (tmp_path / "a/report.html").read_text(encoding="utf-8")
    assert all(title in page for title in ("Training loss: flow", "Training loss: geometry", "Validation during"))

    assert mind(*QUICK, "--steps", 4, "--out", tmp_path / "b") == 0
    assert rows(tmp_path / "b")["gim"]["weights"] == row["weights"]


@pytest.mark.parametrize("settings", [{}, {"world.validation": True}, {"data.hold_out": 1}])
def test_monitored_clips_are_neither_trained_nor_tested_on(settings):
    from benchmarks.planning.plan import make_plan

    splits = make_plan(Request(memory="recent", settings=TINY | {"monitor.clips": 2} | settings)).splits
    assert splits.monitored and not {clip.digest for clip in splits.monitored} & {clip.digest for clip in splits.clips}


def test_a_memorys_own_loss_is_logged_and_an_objective_without_a_teacher_gets_none(tmp_path):
    class Quiet(memops.Objective):
        needs_teacher = False

        def forward(self, evidence):
            assert evidence.features is None
            return evidence.memory.values.square().mean()

    class Tidy(memops.MemoryOperator):
        objectives = (Quiet,)

        def read(self, state, target, embed, generator):
            return self.select(state, [-1], embed)

        def losses(self, state, history, embed):
            return {"size": embed.patches(history.latents).abs().mean()}

    row = harness.run(Tidy, steps=2, out=tmp_path, **SMALL).rows[0]
    assert set(row.curve[0]) == {"step", "flow", "quiet", "size"} and row.teacher is None
    assert not (tmp_path / "cache/features").exists()


@pytest.mark.usefixtures("with_previews")
def test_the_report_shows_all_that_gims_pruning_kept(tmp_path):
    found = harness.run("gim:keep=6", steps=1, out=tmp_path, **SMALL)
    row, (clip, _) = found.rows[0], harness.load_clips(settings=TINY)
    assert row.kept[clip.name][0] == memops.prune(clip.cameras.take(slice(10)), 6)[0].tolist()
    assert (tmp_path / row.glimpses[clip.name]).exists()
    assert "The frames that gim [keep=6] drew on" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_class_serves_wherever_a_name_does():
    class Newest(memops.MemoryOperator):
        Config = attrs.make_class("Config", {"count": attrs.field(default=1, type=int)}, frozen=True)

        def read(self, state, target, embed, generator): ...

    sizes = {"width": 8, "latent_shape": (3, 4, 4), "budget": 4}
    memory = memops.create_operator(Newest, count=2, **sizes)
    assert isinstance(memory, Newest) and memory.config.count == 2 and "newest" not in memops.list_operators()
    assert memops.create_teacher(registry().find("teacher", "colour"), size=(8, 8)).size == (8, 8)
    with pytest.raises(MemopsError, match="a name or a subclass of MemoryOperator"):
        memops.create_operator(dict, **sizes)


@pytest.mark.parametrize("command", [["recall"], ["--steps", 1, "--metrics", "psnr", *sets(world__train_clips=2)]])
@pytest.mark.parametrize("key", ["gim.keep", "memory gim.keep"])
def test_every_command_takes_the_data_set_and_one_memorys_setting_alike(command, key, tmp_path):
    small = sets(data__name="walls", world__context=12, world__future=2, world__test_clips=1, model__chunk=2)
    small += [] if "recall" in command else sets(monitor__clips=0)
    assert mind(*command, "--memory", "gim,recent", "--set", f"{key}=3", *small, "--out", tmp_path) == 0
    assert rows(tmp_path)["gim [keep=3]"]["memory"]["config"]["keep"] == 3
    assert "walls" in rows(tmp_path)["recent"]["clips"][0]["name"]


def test_the_default_teacher_of_footage_needs_no_network(exported, tmp_path, monkeypatch):
    root = shutil.copytree(exported, tmp_path / "data", ignore=shutil.ignore_patterns("depth.npy"))
    monkeypatch.setattr("memops.files.hub.locate", None)
    assert mind("--data", root, *QUICK, "--out", tmp_path / "out") == 0
    assert rows(tmp_path / "out")["gim"]["teacher"] == "colour"


def test_a_setting_of_several_values_takes_text_with_commas_or_one_value():
    def resolved_as(**changes):
        return make_plan(Request(memory="recent", data="suite", settings=TINY | changes)).spec

    assert resolved_as(**{"data.tasks": "room, walls"}).dataset.config["tasks"] == ["room", "walls"]
    assert resolved_as(**{"backbone.ray_frequencies": 2}).model.backbone.config["ray_frequencies"] == [2.0]
