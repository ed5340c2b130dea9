"""`score`, on any model's predictions."""

import json
import shutil

import pytest
import torch
from helpers import DATA, errors, mind, numbered, results, rows, write_clip

from benchmarks.datasets import video
from benchmarks.datasets.records import load_clip
from benchmarks.evaluation.generation import write_video
from memops.registry import create


def score(root, *words, out="out"):
    paths = ["--data", root / "truth", "--pred", root / "pred", "--out", root / out]
    return mind("score", *paths, "--preset", "cpu", "--metrics", "psnr", *words)


def pair(root, name, future, predicted):
    write_clip(root / "truth/1st_data/test/mem_test" / name, numbered(2 + future), 2)
    if predicted:
        video.write(root / "pred/1st_data/mem_test" / name / "video.mp4", numbered(predicted), 24)


def test_minds_own_evaluator_is_matched(tmp_path):
    folder = DATA / "mind-scores"
    paths = ["--data", folder / "truth", "--pred", folder / "prediction", "--out", tmp_path]
    assert mind("score", *paths, "--metrics", "mse,psnr,ssim") == 0
    expected, row = json.loads((folder / "expected.json").read_text()), results(tmp_path)["rows"][0]
    assert results(tmp_path)["protocol"]["size"] == [720, 1280]
    for name in ("mse", "psnr", "ssim"):
        assert row["clips"][0]["per_frame"][name] == pytest.approx(expected[name], rel=1e-4)
        assert row["metrics"][name] == pytest.approx(expected[f"avg_{name}"], rel=1e-4)


def test_every_frame_is_scored_unless_the_official_drop_is_asked_for(tmp_path):
    for count in (77, 100, 480):
        pair(tmp_path, f"{count:03}", count, count)
    for out, words, counts in (("all", [], [77, 100, 480]), ("official", ["--official-frames"], [0, 0, 400])):
        assert score(tmp_path, *words, out=out) == 0
        clips = rows(tmp_path / out)["pred"]["clips"]
        assert [clip["frames"] for clip in clips] == [len(clip["per_frame"]["psnr"]) for clip in clips] == counts


def test_stopping_early_does_not_pay(tmp_path, capsys):
    pair(tmp_path, "early", 9, 5)
    pair(tmp_path, "absent", 9, 0)
    assert score(tmp_path) == 2
    absent, early = errors(capsys)
    assert "'absent' has 0 predicted frames, and needs 9" in absent
    assert "'early' has 5 predicted frames, and needs 9" in early
    pair(tmp_path, "absent", 9, 9)
    assert score(tmp_path, "--horizon", 5) == 0
    assert [clip["frames"] for clip in rows(tmp_path / "out")["pred"]["clips"]] == [5, 5]
    assert results(tmp_path / "out")["protocol"]["horizon"] == 5


def test_a_regenerated_video_is_scored_anew(tmp_path):
    pair(tmp_path, "a", 4, 4)
    assert score(tmp_path) == 0 and rows(tmp_path / "out")["pred"]["metrics"]["psnr"] == pytest.approx(24, abs=1)
    video.write(tmp_path / "pred/1st_data/mem_test/a/video.mp4", list(numbered(6))[2:], 24)
    assert score(tmp_path) == 0 and rows(tmp_path / "out")["pred"]["metrics"]["psnr"] > 45


def test_a_perfect_rollout_at_832_by_480_lines_up_with_16_by_9_truth(tmp_path):
    torch.manual_seed(0)
    frames = [video.resize(torch.randint(256, (36, 64, 3), dtype=torch.uint8), (720, 1280)) for _ in range(2)]
    clip = load_clip(write_clip(tmp_path / "truth/1st_data/test/mem_test/a", frames, 1), "1st")
    path, generated = tmp_path / "pred/1st_data/mem_test/a/video.mp4", list(clip.pixels((480, 832), 1))

    def psnr():
        assert score(tmp_path, "--preset", "paper") == 0
        return rows(tmp_path / "out")["pred"]["metrics"]["psnr"]

    write_video(path, generated, clip, create("codec", "thumbnail", {}, size=(480, 832)))
    assert psnr() > 33
    video.write(path, generated, 24)
    assert psnr() < 27


def test_a_still_video_is_flagged_and_wins_nothing(exported, tmp_path):
    shutil.copytree(exported, tmp_path / "truth")
    for clip in exported.glob("1st_data/test/mem_test/*"):
        still = list(video.read(clip / "video.mp4", 9, 10)) * 4
        video.write(tmp_path / "pred/1st_data/mem_test" / clip.name / "video.mp4", still, 8)
    video.write(tmp_path / "pred/1st_data/mirror_test/a/path-1.mp4", still, 8)
    assert score(tmp_path, "--metrics", "psnr,rpe,reprojection") == 0
    row = rows(tmp_path / "out")["pred"]
    assert row["metrics"]["reprojection"] is None and row["tests"]["mirror_test"]["metrics"]["psnr"] is None
    assert row["metrics"]["rpe_rot"] > 5 and "never move" in (tmp_path / "out/report.html").read_text()


def test_the_mirror_test_compares_the_halves(tmp_path):
    pair(tmp_path, "a", 2, 2)
    there = list(numbered(3))
    video.write(tmp_path / "pred/1st_data/mirror_test/a/path-1.mp4", there + there[::-1], 8)
    video.write(tmp_path / "pred/1st_data/mirror_test/a/path-2.mp4", there + there, 8)
    assert score(tmp_path) == 0
    back, again = rows(tmp_path / "out")["pred"]["tests"]["mirror_test"]["clips"]
    assert back["per_frame"]["psnr"] == [100] * 3 and again["per_frame"]["psnr"] == pytest.approx([24, 100, 24], abs=1)


def test_an_absent_estimator_gives_null_with_a_remedy(tmp_path):
    pair(tmp_path, "a", 3, 3)
    absent = ["--estimator", "vipe", "--set", f"estimator.command={tmp_path / 'vipe'}"]
    assert score(tmp_path, "--metrics", "psnr,rpe", *absent) == 0
    row = rows(tmp_path / "out")["pred"]
    assert row["metrics"]["rpe_rot"] is None and "Install ViPE" in row["missing"]["rpe_rot"] and row["metrics"]["psnr"]
