"""Wan's real layout and the authors' release, from MP4 to MP4."""

import json
import shutil

import pytest
import torch
from helpers import DATA, errors, mind, numbered, rows, sets, write_clip
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from backbones.wan_vae import WanVae
from benchmarks.datasets import video
from benchmarks.datasets.clip import first_frames, latent_count
from benchmarks.evaluation import generation
from benchmarks.training.samples import Samples
from memops import MemopsError, WorldModel

RELEASE = DATA / "gim-world/checkpoint"


@pytest.fixture
def data(tmp_path):
    for split in ("train", "test/mem_test"):
        write_clip(tmp_path / "data/1st_data" / split / "a", numbered(31, (36, 64)), mark=10)
    return tmp_path / "data"


@pytest.mark.parametrize("lora", [0, 2])
def test_the_paper_preset_trains_and_rolls_out_without_reading_the_future(
    pipeline, tiny_vggt, data, tmp_path, monkeypatch, lora
):
    out = tmp_path / "out"
    small = sets(model__size="32,48", model__chunk=2, model__memory_frames=2, memory__keep=3, backbone__lora_rank=lora)
    small += sets(train__batch=2, sampler__steps=2, sampler__guidance=2, score__size="36,64", score__download="false")
    small += sets(**{f"teacher__{key}": value for key, value in tiny_vggt.items()})
    words = ["--preset", "paper", "--base", pipeline, "--data", data, "--steps", 2, "--metrics", "psnr", *small]
    assert mind(*words, "--out", out) == 0
    row = rows(out)["gim [keep=3]"]
    folder = out / row["folder"]
    made = folder / "1st_data/mem_test/a/video.mp4"
    assert row["teacher"] == "vggt" and "geometry" in row["curve"][0] and row["tests"]["mirror_test"]["clips"]
    assert video.probe(made).frames == row["clips"][0]["frames"] == 21

    checkpoint = folder / "checkpoint"
    stored = load_file(checkpoint / "backbone.safetensors")
    assert ("proj_out.weight" in stored) != bool(lora) and stored["blocks.0.camera_proj.weight"].any()
    assert any("lora_B" in name and tensor.any() for name, tensor in stored.items()) == bool(lora)

    # With every frame from the mark on changed, `generate` makes the same video.
    other = write_clip(tmp_path / "other/a", [*numbered(10, (36, 64)), *[torch.zeros(36, 64, 3).byte()] * 21], mark=10)
    assert mind("generate", "--checkpoint", checkpoint, "--clip", other, "--out", tmp_path / "a.mp4") == 0
    assert (tmp_path / "a.mp4").read_bytes() == made.read_bytes()

    if not lora:  # with warm caches, training decodes no video and loads no text encoder

        def guarded(*args, batch=Samples.batch):
            with monkeypatch.context() as patch:
                patch.setattr(video, "read", None)
                return batch(*args)

        monkeypatch.setattr(Samples, "batch", guarded)
        monkeypatch.setattr("transformers.UMT5EncoderModel.from_pretrained", None)
        assert mind(*words, "--out", out, "--memory", "gim,recent") == 0


class Numbers:
    """A codec whose latents list the frames that they cover."""

    stride, lead_in = 4, 8

    def decode(self, latents):
        for i, latent in enumerate(latents):
            yield from latent[-1:] if i == 0 else latent


@settings(max_examples=200, derandomize=True, deadline=None)
@given(mark=st.integers(1, 80), count=st.integers(1, 80), length=st.integers(1, 6))
def test_output_starts_at_the_mark_and_has_every_frame(mark, count, length):
    def covers(start, stop):
        return [list(range(4 * j - 3, 4 * j + 1)) for j in range(start, stop)]

    seen, spans = latent_count(mark, 4), generation.chunks(mark, count, 4, length)
    assert 4 * (seen - 1) < mark and first_frames(spans[-1][1], 4).max() < mark + count
    assert all(0 < stop - start <= length for start, stop in spans)
    frames = generation.decode(Numbers(), covers(0, seen), [covers(*span) for span in spans], mark, count)
    assert list(frames) == list(range(mark, mark + count))


def test_a_release_runs_by_perspective_and_resumes_a_failed_decode(pipeline, data, tmp_path, monkeypatch):
    shutil.copytree(RELEASE, tmp_path / "hub/first_person")
    words = ["--checkpoint", tmp_path / "hub", "--base", pipeline, "--data", data, "--out", tmp_path / "out"]
    words += ["--metrics", "psnr", *sets(sampler__steps=2, score__size="36,64", data__tests="mem_test")]
    with monkeypatch.context() as patch:
        patch.setattr(WanVae, "decode", lambda *_: 1 / 0)
        assert mind(*words) == 1
    monkeypatch.setattr("memops.Rollout.step_together", None)
    assert mind(*words) == 0
    assert rows(tmp_path / "out")["gim"]["clips"][0]["frames"] == 21


def test_a_hub_id_is_downloaded_by_subfolder_and_revision(tmp_path, monkeypatch):
    shutil.copytree(RELEASE, tmp_path / "third_person")
    calls = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *a, **k: calls.append((a, k)) or str(tmp_path))
    assert WorldModel.from_pretrained("owner/name", subfolder="third_person", revision="v1").config.chunk == 3
    ((name,), options), *_ = calls
    assert (name, options["revision"]) == ("owner/name", "v1") and "third_person/*.safetensors" in options[
        "allow_patterns"
    ]


def test_loading_faults_get_one_line_with_a_remedy(tmp_path, monkeypatch):
    def refusal(source):
        with pytest.raises(MemopsError) as caught:
            WorldModel.from_pretrained(source)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    folder = shutil.copytree(RELEASE, tmp_path / "copy")
    path = folder / "memory_encoder.safetensors"
    save_file(load_file(RELEASE / path.name) | {"camera_embed.bias": torch.zeros(3)}, path)
    assert "camera_embed.bias of shape [3], not [48]. Use the config.json" in refusal(folder)
    path.write_bytes(path.read_bytes()[:999])
    assert "not a whole safetensors file" in refusal(folder)
    path.unlink()
    assert "memory_encoder.safetensors: no such file. Copy" in refusal(folder)
    (folder / "config.json").write_text(json.dumps({"format": 2}))
    assert "format 2 is newer than this memops reads (1). Upgrade" in refusal(folder)

    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", unreachable)
    assert "download it elsewhere and give the folder" in refusal("owner/name")


def test_a_first_person_checkpoint_refuses_third_person_clips(data, tmp_path, capsys):
    (data / "1st_data").rename(data / "3rd_data")
    assert mind("--checkpoint", RELEASE, "--data", data, "--out", tmp_path / "out") == 2
    (line,) = errors(capsys)
    assert "trained in 1st person" in line and "Use the third_person checkpoint" in line
