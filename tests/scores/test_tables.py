"""Statistics and what the tables say, each against values worked out another way."""

import attrs
import numpy as np
import pytest
import scipy.stats
import torch
from helpers import numbered, turning
from scored_rows import COLUMNS, row, table

from benchmarks.datasets.clip import Clip
from benchmarks.evaluation.metrics.base import Column, Motion
from benchmarks.evaluation.metrics.motion import RelativePoseError
from benchmarks.evaluation.metrics.poses import relative_pose_errors, step_error
from benchmarks.evaluation.scores import ClipScores
from benchmarks.report import formats, stats, summary, tables
from benchmarks.report.comparison import Comparison
from benchmarks.report.grouping import sections
from benchmarks.report.overview import Overview
from benchmarks.report.results import Cost
from benchmarks.report.verdict import over_tasks, verdict
from memops import harness
from memops.registry import create

NOISY = np.array([1, -1] * 4)
"""Added to a row's clips, it hides any gap below 0.9."""


def headline(*rows):
    (section,) = sections(table(*rows))
    key = section.headline
    return verdict(Comparison.of(section.groups(), "mem_test", key, section.columns[key]))


def bold(found):
    return [(line.name, column) for line in found.lines for column, cell in line.cells.items() if cell.best]


def test_an_interval_is_students_over_clips_however_many_frames_they_have():
    rng = np.random.default_rng(0)
    a = rng.normal(20, 3, 8)
    b = a + rng.normal(0.2, 0.1, 8)
    rows = [row("a", a), row("b", b)]
    for clip in (clip for one in rows for clip in one.clips):
        clip.frames, clip.per_frame = 50, {"psnr": [clip.metrics["psnr"]] * 50}
    (found,) = tables.build(table(*rows))
    own, gap = (found.lines[1].cells[column].value for column in ("PSNR ↑", "PSNR − best"))
    assert (own.low, own.high) == pytest.approx(scipy.stats.ttest_1samp(a, 0).confidence_interval(), abs=0.02)
    assert (gap.low, gap.high) == pytest.approx(scipy.stats.ttest_rel(a, b).confidence_interval())
    assert stats.interval(np.ones((1, 4))).low is None


@pytest.mark.parametrize(("seeds", "luck", "skew"), [(1, 0, False), (1, 0, True), (3, 0.3, False), (3, 1, False)])
def test_the_95_percent_interval_covers_94_to_96_percent_at_16_clips(seeds, luck, skew):
    rng, trials = np.random.default_rng(0), 6000
    clips = (rng.gamma(16, size=(trials, 1, 16)) - 16) / 4 if skew else rng.normal(size=(trials, 1, 16))
    noise = rng.normal(size=(trials, seeds, 16)) if seeds > 1 else 0
    scores = 0.7 * (clips + noise) + luck * rng.normal(size=(trials, seeds, 1))
    covered = np.mean([not stats.interval(trial).excludes_zero for trial in scores])
    print(f"{covered:.2%} covered")
    assert 0.94 <= covered <= 0.96


def test_seeds_that_disagree_take_the_bold_away_and_the_notes_say_what_intervals_cover():
    (lucky,) = tables.build(table(row("a", 20), row("b", 23)))
    assert bold(lucky) and "not of the training seed" in " ".join(lucky.notes)
    (found,) = tables.build(table(row("a", 20), *(row("b", score, seed=n) for n, score in enumerate((23, 21, 19)))))
    assert not bold(found) and "training seeds for b (3), and clips alone for the other rows" in " ".join(found.notes)


@pytest.mark.parametrize("control", [16, 15 - 0.5 + NOISY])
def test_bold_needs_a_clear_lead_over_the_controls_in_an_ablation_too(control):
    results = table(row("a", 14.92), row("b", 15), row("mean", control, "control"))
    assert [bold(found) for found in tables.build(results)] == [[]]
    results.ablations = {"geometry": ["a", "b"]}
    assert [bold(found) for found in tables.build(results)] == [[], []]


def test_a_column_that_a_control_leads_says_that_it_ranks_no_memory():
    (found,) = tables.build(table(row("a", 12), row("b", 15), row("nearest", 16, "control")))
    assert "The control nearest leads in PSNR and MSE, so no memory is ranked there." in found.notes


def test_a_column_that_pays_for_standing_still_leaves_still_videos_out_and_marks_no_winner():
    results = table(row("a", 12), row("b", 15), row("frozen", 30, "control"))
    results.columns = {"mse": attrs.evolve(COLUMNS["mse"], pays_stillness=True)}
    for clip in results.row("frozen").clips:
        clip.still = True
    (found,) = tables.build(results)
    assert [line.cells["MSE ↓"].text for line in found.lines] == ["0.083", "0.067", "–"] and not bold(found)


def test_no_video_has_a_worse_step_error_than_a_still_one():
    def path(steps):
        c2w = np.tile(np.eye(4), (len(steps), 1, 1))
        c2w[:, :3, 3] = steps.cumsum(0)
        return c2w

    steps = np.tile([0, 0, 0.2], (40, 1))
    jitter = np.diff(np.random.default_rng(0).normal(0, 0.15, (41, 3)), axis=0)
    true, still, unsteady = path(steps), path(0 * steps), path(steps + jitter)
    minds = [relative_pose_errors(video, true).translation.mean() for video in (still, unsteady)]
    assert minds[0] < minds[1]
    sine = np.sqrt(1 - (1 - scipy.spatial.distance.cosine((steps + jitter)[1:].ravel(), steps[1:].ravel())) ** 2)
    assert step_error(unsteady, true) == pytest.approx(sine) and sine < 0.9
    assert step_error(still, true) == step_error(path(-steps), true) == 1
    assert step_error(path(100 * steps), true) == pytest.approx(0, abs=1e-9) and step_error(true, still) is None


@pytest.mark.parametrize(
    ("others", "words"),
    [
        ([row("a", 12)], "b leads in PSNR, ahead of a by 3.00."),
        ([row("a", 14.5 + NOISY)], "b scores 15.00 in PSNR, which is within the noise of a."),
        ([row("a", 14.9), row("c", 14.5 + NOISY)], "b scores 15.00 in PSNR, which is within the noise of c."),
        ([row("warp", 14.5 + NOISY, "control")], "Its gap to the control warp, 0.50, is within the noise."),
        ([row("warp", 15.5 + NOISY, "control")], "and the control warp 15.50, a gap within the noise."),
    ],
)
def test_the_headline_claims_no_more_than_the_paired_intervals(others, words):
    assert headline(row("b", 15), *others).endswith(words)


def test_rows_on_different_backbones_are_ranked_only_with_a_warning():
    def warnings(*rows):
        return [note for note in next(tables.build(table(*rows))).notes if "different backbones" in note]

    policies = [row(f"policy:{name}", 15, "policy", backbone="starter:causal") for name in ("sink", "window")]
    assert not warnings(*policies, row("mean", 9, "control")) and not warnings(row("gim", 14), row("ssm", 13))
    (note,) = warnings(*policies, row("gim", 14), row("sana", 12, "model"))
    assert "policy:sink and policy:window on starter:causal; gim on a backbone trained with each memory; sana" in note


def test_the_cost_table_has_what_each_kind_of_row_has():
    memory = Cost(tokens=96, state_bytes=3000, chunk_seconds=0.02, chunk_quartiles=(0.01, 0.04), chunk_flops=5 * 10**6)
    policy = Cost(tokens=48, device_bytes=7000, host_bytes=0)
    *_, costs = tables.build(table(row("gim", 20, cost=memory), row("policy:sink", 10, "policy", cost=policy)))
    assert formats.markdown([costs]).splitlines()[2:6] == [
        "| | Tokens | State (kB) | On the device (kB) | On the host (kB) | Chunk (ms) | Chunk (MFLOPs) |",
        "|:--|--:|--:|--:|--:|--:|--:|",
        "| gim | 96 | 3 | – | – | 20.0 [10.0, 40.0] | 5.0 |",
        "| policy:sink | 48 | – | 7 | 0 | – | – |",
    ]


def test_a_baseline_gives_each_rows_paired_difference_in_every_score():
    spread = np.arange(8.0)
    results = table(row("a", 10 + spread), row("deep", 12 + spread, uses_depth=True), row("b", 15 + spread))
    results.baseline = "deep"
    _, found = tables.build(results)
    gaps = {line.name: f"{line.cells['PSNR ↑'].text} {line.cells['PSNR ↑'].span}" for line in found.lines}
    assert gaps == {"b": "3.00 [3.00, 3.00]", "deep †": "– ", "a": "-2.00 [-2.00, -2.00]"}
    assert "minus deep †" in found.title and found.columns == ["PSNR ↑", "MSE ↓"]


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
    [
        (16, "None beats the controls: b scores 15.00 in PSNR, and the control mean 16.00."),
        (13, "best control, mean, by 2.00."),
    ],
)
def test_the_headline_crowns_no_memory_that_a_control_beats(mean, words):
    baselines = [row("mean", mean, "control"), row("frozen", 9, "control"), row("codec", 30, "control")]
    assert headline(row("a", 12), row("b", 15), *baselines).endswith(words)


def test_a_rows_score_is_the_mean_of_its_clips_and_actions_are_weighed_by_their_steps():
    def clip(score, count):
        actions = {"overall": {"count": count, "rpe_trans_mean": score, "rpe_rot_mean": 0}}
        return ClipScores(name=str(score), frames=1, metrics={"psnr": score}, actions=actions)

    found = summary.summarise([clip(1, 1), clip(2, 1), clip(9, 8)])
    assert found.metrics["psnr"] == 4 and found.actions["overall"]["rpe_trans"] == 7.5


@pytest.mark.usefixtures("with_controls")
def test_correlation_and_task_psnr_equal_numpys_and_blur_wins_nothing():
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


def in_tasks(scores, **kinds):
    """Rows of the tasks walls and gap, whose whole frames all score 20."""
    rows = []
    for name, pair in scores.items():
        for task, score in zip(("walls", "gap"), pair):
            rows.append(row(name, score, kinds.get(name, "memory"), task=task, uses_depth=name == "deep"))
            for owner in (rows[-1], *rows[-1].clips):
                owner.metrics |= {"task_psnr": owner.metrics["psnr"], "psnr": 20.0}
    results = table(*rows)
    results.columns = COLUMNS | {"task_psnr": Column("Task PSNR", 2, higher=True)}
    return results


def overview_of(results):
    own = list(sections(results))
    return Overview.of(own, own[0].headline)


def test_the_overview_measures_each_task_from_its_best_memory_without_true_depth():
    scores = {"a": (21, 10), "b": (15, 14), "deep": (30, 30), "c": (20.5 + NOISY, 13.5 + NOISY)}
    lines = overview_of(in_tasks(scores)).lines()
    assert {line.name: [spot.gap_text for spot in line.spots.values()] for line in lines} == {
        "deep †": ["+9.0", "+16.0", "+13.0"],
        "c": ["≈", "≈", "0"],
        "a": ["0", "−4.0", "−1.5"],
        "b": ["−6.0", "0", "−2.5"],
    }
    assert [line.weakest for line in lines] == [None, None, "gap", "walls"]
    assert [[spot.shade > 0 for spot in line.spots.values()] for line in lines[1:3]] == [[0, 0, 0], [0, 1, 1]]


def test_one_named_score_runs_from_the_overview_to_each_verdict():
    results = in_tasks({"a": (19, 12), "nearest": (16, 17)}, nearest="control")
    assert {section.headline for section in sections(results)} == {"task_psnr"}
    assert over_tasks(overview_of(results)) == [
        "None beats the controls: a scores 15.50 in Task PSNR, averaged over 2 tasks, and the control nearest 16.50.",
        "Clearly ahead of every control: a in walls.",
    ]
    first, _, walls, _ = tables.build(results)
    assert first.title.startswith("Task PSNR by task") and [c for c in walls.columns if "best" in c] == [
        "Task PSNR − best"
    ]
    for one in results.rows[1::2]:
        one.metrics["task_psnr"] = None
    assert {section.headline for section in sections(results)} == {"psnr"}


def test_the_mean_over_tasks_does_not_count_a_shared_scene_twice():
    scene = np.random.default_rng(1).normal(20, 2, 8)
    overview = overview_of(in_tasks({"a": (scene, scene)}))
    alone, mean = (one.cells()["a"].value for one in (overview.tasks["gap"], overview.mean))
    assert attrs.astuple(mean) == pytest.approx(attrs.astuple(alone))


def test_the_mean_over_tasks_weighs_them_alike_though_one_has_unscored_clips():
    results = in_tasks({"a": (10, 20 + NOISY)})
    for clip in results.rows[1].clips[:2]:
        clip.metrics["task_psnr"] = None
    assert overview_of(results).mean.cells()["a"].value.mean == pytest.approx(15, abs=0.01)


def test_a_pose_error_is_against_the_cameras_from_the_mark_on_and_filed_under_their_keys():
    """As in MIND, a frame's keys belong to the step that leaves it."""
    actions = [[0, 0, 0, 0], [0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 2], [2, 0, 0, 0]]
    clip = Clip.from_frames("turn", torch.stack(list(numbered(5))), turning([0, 1, 3, 13, 43]), mark=2, actions=actions)
    scores = RelativePoseError().score(Motion(clip, 3, True, create("estimator", "direct", {}), None))
    by_key = {name: group["rpe_rot_mean"] for name, group in scores.actions.items() if name.startswith("act:")}
    assert by_key == pytest.approx({"act:forward": 10, "act:look_right": 30}) and scores.metrics[
        "rpe_rot"
    ] == pytest.approx(20)
