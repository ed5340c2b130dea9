"""Statistics and what the tables say, each against values worked out another way."""

import numpy as np
import pytest
import scipy.stats
import torch
from helpers import numbered, turning

from benchmarks.datasets.clip import Clip
from benchmarks.evaluation.metrics.base import Column, Motion
from benchmarks.evaluation.metrics.motion import RelativePoseError
from benchmarks.evaluation.scores import ClipScores
from benchmarks.report import charts, formats, overview, summary, tables
from benchmarks.report.grouping import sections
from benchmarks.report.results import Results, Row
from benchmarks.report.verdict import verdict
from memops import harness
from memops.registry import create

NOISE = np.random.default_rng(0).normal(0, 0.01, 8)
COLUMNS = {"psnr": Column("PSNR", 2, higher=True), "mse": Column("MSE", 3, higher=False)}


def row(name, psnr, kind="memory", **fields):
    scores = np.broadcast_to(psnr + NOISE, NOISE.shape)
    clips = [ClipScores(name=str(n), frames=1, metrics={"psnr": s, "mse": 1 / s}) for n, s in enumerate(scores)]
    return summary.with_scores(Row(name=name, perspective="1st", seed=0, kind=kind, **fields), {"mem_test": clips})


def table(*rows):
    return Results(protocol={"data": "test"}, rows=list(rows), columns=COLUMNS)


def test_the_best_memory_is_bold_in_either_direction_and_gaps_are_taken_from_it():
    (found,) = tables.build(table(row("poor", 10), row("good", 20), row("codec", 30, "control")))
    cells = {line.name: line.cells for line in found.lines}
    assert list(cells) == ["good", "poor", "codec"]
    assert [(name, column) for name in cells for column, cell in cells[name].items() if cell.best] == [
        ("good", "PSNR ↑"),
        ("good", "MSE ↓"),
    ]
    assert [cells[name]["PSNR − best"].text for name in cells] == ["–", "-10.00", "10.00"]
    assert "| good | **20.00**" in formats.markdown([found]) and r"good & \textbf{20.00}" in formats.latex([found])


def test_clips_are_paired_by_name_and_a_row_that_lacks_one_is_partial():
    spread = np.arange(8.0) * 3
    good, poor, partial = row("good", 21 + spread), row("poor", 20 + spread), row("partial", 99)
    poor.clips.reverse()
    partial.clips[0].metrics["psnr"] = None
    (found,) = tables.build(table(good, poor, partial))
    cells = {line.name: line.cells["PSNR ↑"] for line in found.lines}
    assert cells["good"].best and cells["partial"].text == "99.00*" and not cells["partial"].best


@pytest.mark.parametrize(
    ("mean", "words"),
    [(16, "None beats the controls: b scores 15.00 in PSNR, and mean 16.00."), (13, "best control, mean, by 2.00.")],
)
def test_the_headline_crowns_no_memory_that_a_control_beats(mean, words):
    baselines = [row("mean", mean, "control"), row("frozen", 9, "control"), row("codec", 30, "control")]
    (section,) = sections(table(row("a", 12), row("b", 15), *baselines))
    assert verdict(section).endswith(words)


def test_a_rows_score_is_the_mean_of_its_clips_and_actions_are_weighed_by_their_steps():
    def clip(score, count):
        actions = {"overall": {"count": count, "rpe_trans_mean": score, "rpe_rot_mean": 0}}
        return ClipScores(name=str(score), frames=1, metrics={"psnr": score}, actions=actions)

    found = summary.summarise([clip(1, 1), clip(2, 1), clip(9, 8)])
    assert found.metrics["psnr"] == 4 and found.actions["overall"]["rpe_trans"] == 7.5


def test_correlation_and_task_psnr_equal_numpys_and_blur_wins_nothing():
    import attrs

    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(7, 48, 64, 3), dtype=np.uint8)
    predicted = (0.5 * frames[4:] + rng.integers(128, size=frames[4:].shape)).astype(np.uint8)
    masks = rng.random((3, 48, 64)) < np.array([0.5, 0, 0.1])[:, None, None]
    clip = Clip.from_frames("noise", frames, turning([0, 90, 180, 270, 0, 45, 90]), mark=4)

    class One(harness.Dataset):
        def clips(self, split, options):
            return [attrs.evolve(clip, focus=lambda: iter(torch.from_numpy(masks)))]

    found = harness.evaluate(lambda clip: predicted, name="mine", data=One, metrics="correlation,task_psnr", steps=0)
    mean = frames[:4].mean(0)
    cosine = 1 - scipy.spatial.distance.cosine((predicted - mean).ravel(), (frames[4:] - mean).ravel())
    psnr = 10 * np.log10(255**2 / np.square(predicted.astype(float) - frames[4:])[masks].mean())
    assert found.row("mine").metrics == pytest.approx({"correlation": cosine, "task_psnr": psnr}, abs=1e-4)
    assert found.row("mean").metrics["correlation"] == 0 and found.rows[0].revisit == pytest.approx(2 / 3)


def test_the_overview_measures_each_task_from_its_best_memory_without_true_depth():
    scores = {"a": (20, 10), "b": (15, 14), "deep": (30, 30)}
    rows = [
        row(name, score, task=task, uses_depth=name == "deep")
        for name, pair in scores.items()
        for task, score in zip(("walls", "gap"), pair)
    ]
    lines = overview.lines(list(sections(table(*rows))), {"walls": "one", "gap": "two"})
    assert {line.name: [round(spot.gap) for spot in line.spots] for line in lines} == {
        "deep †": [10, 16],
        "a": [0, -4],
        "b": [-5, 0],
    }
    assert [line.weakest and line.weakest.task for line in lines] == [None, "gap", "walls"]


def test_a_chart_of_one_point_is_left_out():
    def drawn(steps):
        return charts.training({"a": [row("a", 1, curve=[{"step": step, "flow": 1.0} for step in steps])]})

    assert not any(drawn([1]).values()) and drawn([1, 2])["Training loss: flow"]


def test_a_pose_error_is_against_the_cameras_from_the_mark_on_and_filed_under_their_keys():
    """As in MIND, a frame's keys belong to the step that leaves it."""
    actions = [[0, 0, 0, 0], [0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 2], [2, 0, 0, 0]]
    clip = Clip.from_frames("turn", torch.stack(list(numbered(5))), turning([0, 1, 3, 13, 43]), mark=2, actions=actions)
    scores = RelativePoseError().score(Motion(clip, 3, True, create("estimator", "direct", {}), None))
    by_key = {name: group["rpe_rot_mean"] for name, group in scores.actions.items() if name.startswith("act:")}
    assert by_key == pytest.approx({"act:forward": 10, "act:look_right": 30}) and scores.metrics[
        "rpe_rot"
    ] == pytest.approx(20)
