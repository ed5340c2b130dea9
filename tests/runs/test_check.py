"""`check` on a machine that lacks weights, and writing to a disk that is full."""

import errno
import os
import re

import huggingface_hub.constants
import pytest
import safetensors.torch
import torch
from helpers import errors, mind, numbered, write_clip

from benchmarks.datasets import video
from benchmarks.evaluation.metrics.perceptual import ALEXNET_FILE
from benchmarks.training.counting import counted
from memops.files import hub, storage


def test_check_estimates_its_time_and_downloads_nothing(tmp_path, monkeypatch, capsys):
    for split in ("train", "test/mem_test"):
        write_clip(tmp_path / "data/1st_data" / split / "a", numbered(90), mark=10)
    asked = []
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda url, *_, **__: asked.append(url))
    monkeypatch.setattr(hub, "_download", lambda name, *_: asked.append(name))
    status = mind("check", "--preset", "paper", "--data", tmp_path / "data", "--out", tmp_path / "out")
    said = capsys.readouterr().err
    assert (status, asked) == (0, []), said
    assert "lpips is not checked" in said and "dino is not checked" in said and "will be null" not in said
    assert "Wan2.1-T2V-1.3B-Diffusers is not on this machine" in said and "VGGT-1B is not on this machine" in said
    assert re.search(r"2 clips, 180 frames in all, will take about 0:00:\d\d", said) and "180/180" in said
    # Wan's 1.4 billion weights, with gradients and two moments, take 22 GB before any activation.
    gigabytes = re.search(r"gim: training ([\d.]+) GB for [\d,.]+ hours, generating", said)[1]
    assert "not measured" in said and 22 < float(gigabytes) < 72


def test_the_count_of_a_product_is_its_size_and_two_operations_a_term():
    a, b = torch.empty(100, 30, device="meta"), torch.empty(30, 7, device="meta")
    with counted() as tally:
        for _ in range(3):
            (a @ b).T.sum().item()
    assert (tally.flops, tally.peak, tally.live) == (3 * 2 * 100 * 30 * 7, 4 * (100 * 7 + 1), 0)


def test_the_alexnet_file_has_the_name_that_torchvision_gives_it():
    from torchvision.models import AlexNet_Weights

    assert AlexNet_Weights.IMAGENET1K_V1.url.endswith(f"/{ALEXNET_FILE}")


def fill_the_disk(monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", refuse)


def test_a_full_disk_is_reported_with_the_file_and_a_remedy(tmp_path, monkeypatch, capsys):
    fill_the_disk(monkeypatch)
    assert mind("export", "--out", tmp_path) == 2
    (line,) = errors(capsys)
    assert line.startswith(f"error: {tmp_path / 'NOT-MIND.txt'}: cannot be written") and "Free some space" in line
    with pytest.raises(OSError, match=r"a\.mp4: cannot be written") as raised:
        video.write(tmp_path / "a.mp4", numbered(2), 24)
    assert raised.value.errno == errno.ENOSPC and not list(tmp_path.iterdir())


def test_a_full_disk_under_safetensors_keeps_the_old_file(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise safetensors.SafetensorError(f"Error while serializing: I/O error: {os.strerror(errno.ENOSPC)}")

    storage.write_tensors(tmp_path / "a", {"x": torch.ones(1)})
    monkeypatch.setattr(safetensors.torch, "save_file", refuse)
    with pytest.raises(OSError, match="Free some space") as raised:
        storage.write_tensors(tmp_path / "a", {"x": torch.zeros(1)})
    assert (raised.value.errno, raised.value.filename) == (errno.ENOSPC, str(tmp_path / "a"))
    assert storage.read_tensors(tmp_path / "a")[0]["x"] == 1
