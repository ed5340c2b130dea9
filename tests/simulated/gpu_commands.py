"""Every command and metric, as a user with a GPU would run them."""

import lean
import pytest
import torch
from helpers import QUICK, SHORT, mind, results, rows, sets
from tiny_teachers import tiny_teachers

from benchmarks.evaluation.metrics.perceptual import Dino, Lpips

METRICS = "mse,psnr,task_psnr,correlation,ssim,rpe,reprojection"


@pytest.mark.parametrize("bfloat16", [False, True])
def test_a_run_gives_the_cpus_scores_and_its_checkpoint_generates(tmp_path, bfloat16):
    words = ["--data", "noise", *QUICK, "--metrics", METRICS, *sets(monitor__clips=1, monitor__times=1)]
    words += sets(train__bfloat16=bfloat16, world__test_clips=1)
    assert mind(*words, "--device", "cpu", "--out", tmp_path / "cpu") == 0
    with lean.with_extras("timing", "previews", "controls"):
        assert mind(*words, "--out", tmp_path / "gpu") == 0
    assert "CPU" not in results(tmp_path / "gpu")["hardware"]
    on_cpu, on_gpu = (rows(tmp_path / device) for device in ("cpu", "gpu"))
    assert on_gpu["codec"]["metrics"] == pytest.approx(on_cpu["codec"]["metrics"], rel=1e-3)
    assert on_gpu["gim"]["metrics"]["psnr"] == pytest.approx(on_cpu["gim"]["metrics"]["psnr"], abs=0.1)
    assert None not in on_gpu["gim"]["metrics"].values()

    assert mind("export", "--out", tmp_path / "data", *SHORT) == 0
    checkpoint = tmp_path / "gpu/rows/gim/seed-0/checkpoint"
    made = tmp_path / "made/1st_data/mem_test"
    for clip in (tmp_path / "data/1st_data/test/mem_test").iterdir():
        assert mind("generate", "--checkpoint", checkpoint, "--clip", clip, "--out", made / clip.name) == 0
    scoring = ["--preset", "cpu", "--data", tmp_path / "data", "--pred", tmp_path / "made", "--metrics", "psnr,ssim"]
    assert mind("score", *scoring, "--out", tmp_path / "scored") == 0
    assert mind("report", tmp_path / "gpu", "--out", tmp_path / "report") == 0


def test_check_recall_and_the_learned_codec_run(tmp_path):
    assert mind("check", "--memory", "recent", *QUICK, "--out", tmp_path / "check") == 0
    small = sets(world__context=20, world__future=4, world__test_clips=1, model__chunk=2)
    assert mind("recall", "--data", "room", "--memory", "uniform", *small, "--out", tmp_path / "recall") == 0
    learned = sets(codec__name="learned", codec__steps=2, world__test_clips=1)
    assert mind("--memory", "recent", *QUICK, *learned, "--out", tmp_path / "learned") == 0


def test_the_perceptual_metrics_give_the_cpus_scores(gpu, tmp_path):
    from torchvision.models import alexnet

    trunk, dino = alexnet().state_dict(), tiny_teachers(tmp_path)["dinov2"]["model"]
    a, b = torch.rand(2, 1, 3, 48, 64)
    for build in (lambda device: Lpips(trunk, device), lambda device: Dino(dino, False, device)):
        on_cpu = build(torch.device("cpu"))(a, b)
        torch.testing.assert_close(build(gpu)(a.to(gpu), b.to(gpu)).cpu(), on_cpu, atol=1e-5, rtol=1e-3)


def test_the_ways_of_the_speed_command_agree_in_bfloat16(gpu, monkeypatch):
    from benchmarks.speed import __main__ as speed
    from benchmarks.speed import timing

    monkeypatch.setattr(timing, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 0)
    comparisons = [one for one in speed._comparisons(gpu, small=True, compiled=False) if "paper" not in one.tokens]
    for comparison in comparisons:
        comparison.run(gpu)
    print(*timing.table(comparisons), sep="\n")
    assert all(one.seconds and not one.is_wrong for each in comparisons for one in each.timings.values())
