"""`score`, on any model's predictions."""

import json
import shutil
from fractions import Fraction

import pytest
import torch
from helpers import DATA, errors, mind, numbered, results, rows, write_clip
from PIL import Image

from benchmarks.datasets import video
from benchmarks.datasets.records import load_clip
from benchmarks.evaluation.config import ScoreConfig
from benchmarks.evaluation.generation import write_video
from benchmarks.evaluation.metrics.base import Compared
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
    assert psnr() > 32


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


@pytest.mark.parametrize("short", [1, 3])
def test_a_whole_clip_that_ends_with_its_last_whole_latent_is_scored(tmp_path, short):
    pair(tmp_path, "a", 9, 0)
    video.write(tmp_path / "pred/1st_data/mem_test/a/video.mp4", list(numbered(11 - short))[2:], 24)
    assert score(tmp_path, "--metrics", "psnr,rpe") == 0
    (clip,) = rows(tmp_path / "out")["pred"]["clips"]
    assert (clip["frames"], clip["shortfall"], len(clip["per_frame"]["psnr"])) == (9 - short, short, 9 - short)
    assert clip["metrics"]["psnr"] > 45 and "decoded" not in str(clip["missing"])
    assert f"ends early in 1 clips, by at most {short} frames" in (tmp_path / "out/tables.md").read_text()
    pair(tmp_path, "a", 20, 9 - short)  # short of a horizon, and not of the clip's end
    assert score(tmp_path, "--horizon", 9, out="other") == 2


def test_another_frame_rate_is_warned_of_and_images_are_scored(tmp_path, capsys):
    folder = tmp_path / "pred/1st_data/mem_test"
    for name, rate in (("slow", 16), ("ntsc", Fraction(24000, 1001))):
        pair(tmp_path, name, 11, 0)
        video.write(folder / name / "video.mp4", list(numbered(13))[2:], rate)
    pair(tmp_path, "images", 11, 0)
    (folder / "images").mkdir()
    for number, frame in enumerate(video.read(tmp_path / "truth/1st_data/test/mem_test/images/video.mp4", 2)):
        Image.fromarray(frame.numpy()).save(folder / f"images/{number}.png")
    assert score(tmp_path) == 0
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "fps" in line]
    assert "'slow': predicted at 16 fps, and the truth is at 24 fps" in warning
    images = rows(tmp_path / "out")["pred"]["clips"][0]
    assert images["name"] == "images" and images["per_frame"]["psnr"] == [100] * 11


@torch.no_grad()
def test_minds_form_of_dino_is_what_its_processor_gives_for_frames_in_0_to_1(tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**sizes, num_register_tokens=4)).eval()
    model.save_pretrained(tmp_path)
    frames, config = torch.rand(2, 3, 36, 64), ScoreConfig(dino_model=str(tmp_path), download=False)
    inputs = transformers.DINOv3ViTImageProcessorFast()(images=frames, return_tensors="pt")
    a, b = torch.nn.functional.normalize(model(**inputs).last_hidden_state[:, 5:], dim=-1)
    found, columns = {}, {}
    for form in ("plain", "mind"):
        metric = create("metric", "dino", {"form": form})
        metric.setup(config, torch.device("cpu"))
        found[form] = float(metric.measure(Compared(frames[:1], frames[1:])))
        columns |= metric.columns("dino", ScoreConfig())
    assert found["mind"] == pytest.approx(float((a - b).square().mean()), rel=0.01)
    assert found["plain"] > 3 * found["mind"]
    assert "form=mind" in columns["dino"].note and "MIND's form" in columns["dino_mind"].title
