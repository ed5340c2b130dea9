"""`score` lines a prediction up with its truth where that is certain, and otherwise says why it cannot."""

import numpy as np
import pytest
import torch
from footage import K, render, stroll, warnings
from helpers import errors, mind, rows, write_clip

from benchmarks.datasets import video

SMALL = ["--preset", "cpu", "--metrics", "psnr", "--set", "score.fit=cover"]
MARK, FUTURE = 3, 12
NOISE = np.random.default_rng(0).integers(0, 256, (FUTURE + 1, 24, 32, 3), np.uint8)


def filmed(start=MARK, count=FUTURE, step=1.0):
    """`count` frames of the true scene, `step` true frames apart."""
    moments = np.round(20 * (start + step * np.arange(count))).astype(int)
    return render(stroll(400, speed=1 / 20)[moments], K)[0]


@pytest.fixture
def score(tmp_path):
    truth = write_clip(tmp_path / "truth/1st_data/test/mem_test/a", torch.from_numpy(filmed(0, MARK + FUTURE)), MARK)
    video.write(truth / "video.mp4", torch.from_numpy(filmed(0, MARK + FUTURE)), 24, lossless=True)

    def score(frames, *words, fps=24):
        """The PSNR of each frame, or None if the prediction is refused."""
        video.write(tmp_path / "pred/1st_data/mem_test/a/video.mp4", map(torch.as_tensor, frames), fps, lossless=True)
        paths = ["--data", tmp_path / "truth", "--pred", tmp_path / "pred", "--out", tmp_path / "out"]
        if mind("score", *paths, *SMALL, *words) == 0:
            return rows(tmp_path / "out")["pred"]["clips"][0]["per_frame"]["psnr"]

    return score


def test_a_stretched_or_cropped_prediction_is_aligned(score, capsys):
    stretched = [video.resize(frame, (48, 48)) for frame in torch.from_numpy(filmed())]
    assert min(score(stretched)) > 40 and "is stretched back" in warnings(capsys)[0]
    assert max(score(stretched, "--pred-fit", "mind")) < 25
    assert score(filmed()[:, :, 4:-4]) == [100] * FUTURE and "the truth is cropped too" in warnings(capsys)[0]
    assert score(NOISE[:FUTURE, :, :24]) is None and "--pred-fit stretch" in errors(capsys)[0]


def test_a_prediction_that_opens_with_its_start_frame_is_aligned(score, capsys):
    assert score(filmed(MARK - 1, FUTURE + 1)) == [100] * FUTURE and "last of the context" in warnings(capsys)[0]
    assert score(filmed(MARK - 1, FUTURE)) == [100] * (FUTURE - 1)
    assert score(filmed(MARK, FUTURE + 1)) == [100] * FUTURE
    assert score(NOISE) is None and "--pred-start context" in errors(capsys)[0]
    assert score([NOISE[0], *filmed()], "--pred-start", "context") == [100] * FUTURE


def test_a_model_that_only_lags_at_first_is_not_shifted(score, capsys):
    first, *rest = score([*filmed(MARK - 1, 1), *filmed()[1:]])
    assert first < 40 and rest == [100] * (FUTURE - 1) and "--pred-start" in warnings(capsys)[0]


def test_another_frame_rate_is_paired_by_time_if_the_durations_agree(score, capsys):
    for fps in (16, 48):
        assert score(filmed(count=FUTURE * fps // 24, step=24 / fps), fps=fps) == [100] * FUTURE
    assert score(filmed(MARK - 1, 7, 2), "--pred-start", "context", fps=12) == [100] * FUTURE
    assert score(filmed(count=10), fps=12) is None and "--pred-fps" in errors(capsys)[0]
    assert score(filmed(count=10), "--pred-fps", 24, fps=12) == [100] * 10
