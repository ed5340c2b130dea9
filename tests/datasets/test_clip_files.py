"""What a clip's folder holds: exact pixels, depth, and records as people write them. And a model's predictions."""

import json
from fractions import Fraction

import attrs
import av
import numpy as np
import pytest
import torch
from helpers import numbered, write_clip
from PIL import Image

from benchmarks.datasets import records, video
from benchmarks.datasets.predictions import open_prediction
from benchmarks.datasets.records import load_clip
from benchmarks.provenance.fingerprints import file_digest
from memops import MemopsError


def noise(count, size=(33, 47)):
    return torch.randint(256, (count, *size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def edit(folder, change):
    data = json.loads((folder / "action.json").read_text())
    change(data)
    (folder / "action.json").write_text(json.dumps(data))


def encode(path, frames, matrix=None):
    """Frames as another program would store them: with a colour matrix's tag, or with none."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=24, options={"crf": "0", "preset": "veryfast"})
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = frames[0].height, frames[0].width, "yuv444p"
        if matrix:
            encoder.colorspace = matrix
        for frame in frames:
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return torch.stack(list(video.read(path)))


@pytest.mark.parametrize("size", [(33, 47), (257, 259)])
def test_lossless_video_gives_back_every_value(size, tmp_path):
    video.write(tmp_path / "a.mp4", noise(2, size), 24, lossless=True)
    assert torch.equal(torch.stack(list(video.read(tmp_path / "a.mp4"))), noise(2, size))


def test_a_video_whose_metadata_is_not_utf8_is_read(tmp_path):
    path = tmp_path / "a.mp4"
    video.write(path, noise(2), 24, lossless=True)
    stored = path.read_bytes()
    assert b"VideoHandler" in stored
    path.write_bytes(stored.replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))
    assert torch.equal(torch.stack(list(video.read(path))), noise(2))


def test_the_colour_tag_leaves_small_frames_as_they_were(tmp_path):
    video.write(tmp_path / "a.mp4", noise(3), 24)
    untagged = encode(tmp_path / "b.mp4", [av.VideoFrame.from_ndarray(x, format="rgb24") for x in noise(3).numpy()])
    assert torch.equal(torch.stack(list(video.read(tmp_path / "a.mp4"))), untagged)


@pytest.mark.parametrize(("size", "preview"), [((32, 48), False), ((32, 48), True), ((720, 128), False)])
def test_lossy_video_is_tagged_with_the_matrix_that_made_it(size, preview, tmp_path):
    green = torch.tensor([0, 255, 0], dtype=torch.uint8).expand(*size, 3)
    video.write(tmp_path / "a.mp4", [green], 24, preview=preview)
    with av.open(tmp_path / "a.mp4") as container:
        frame = next(container.decode(video=0))
    assert (frame.colorspace, frame.color_range) == (6, 1)  # SMPTE 170M, which is BT.601; limited range
    assert bytes(frame.planes[0])[0] == pytest.approx(16 + 219 * 0.587, abs=1.5)


@pytest.mark.parametrize(
    ("tag", "luma"), [(None, (0.299, 0.587, 0.114)), (1, (0.2126, 0.7152, 0.0722)), (9, (0.2627, 0.678, 0.0593))]
)
def test_video_is_read_by_its_colour_tag(tag, luma, tmp_path):
    colour = np.array([32, 200, 64])
    y = colour @ luma / 255
    u, v = ((colour[i] / 255 - y) / (2 - 2 * luma[i]) for i in (2, 0))
    frame = av.VideoFrame(32, 32, "yuv444p")
    for plane, value in zip(frame.planes, (16 + 219 * y, 128 + 224 * u, 128 + 224 * v)):
        plane.update(bytes([round(value)]) * plane.buffer_size)
    assert encode(tmp_path / "a.mp4", [frame], tag)[0, 0, 0].tolist() == pytest.approx(colour, abs=2)


def test_depth_is_read_written_and_part_of_the_digest(tmp_path):
    folder = write_clip(tmp_path / "a", noise(5), 2)
    plain = load_clip(folder, "1st")
    assert plain.footage.depth() is None and plain.footage.digest == file_digest(folder / "video.mp4")

    metres = np.random.default_rng(0).uniform(0.1, 80, (5, 4, 6))
    metres[1, 0, :4] = [np.nan, np.inf, -1, 0]
    np.save(folder / "depth.npy", np.asfortranarray(metres))
    metres[1, 0, :4] = 0
    deep = load_clip(folder, "1st")
    assert deep.digest != plain.digest
    records.write_clip(tmp_path / "b", deep)
    copy = load_clip(tmp_path / "b", "1st")
    for clip in (deep, copy):
        np.testing.assert_allclose(torch.stack(list(clip.footage.depth())), metres, rtol=5e-4)
    assert torch.equal(torch.stack(list(copy.pixels())), torch.stack(list(deep.pixels())))

    np.save(folder / "depth.npy", 2 * metres)
    assert load_clip(folder, "1st").digest != deep.digest
    records.write_clip(tmp_path / "b", plain)
    assert load_clip(tmp_path / "b", "1st").footage.depth() is None


@pytest.mark.parametrize(
    ("maps", "cause"),
    [
        (np.ones((4, 2, 2)), "4 depth maps, and the clip has 5"),
        (np.ones((5, 2, 2), np.uint16), "floating-point numbers, in metres"),
        (np.ones((5, 2)), r"not \[frames, height, width\]"),
        (np.array([{}] * 5), "not a .npy file of numbers"),
    ],
)
def test_a_wrong_depth_file_is_named(maps, cause, tmp_path):
    np.save(write_clip(tmp_path, numbered(5), 2) / "depth.npy", maps)
    with pytest.raises(MemopsError, match=f"depth.npy: .*{cause}"):
        load_clip(tmp_path, "1st")


def test_a_training_clip_needs_no_mark(tmp_path):
    edit(write_clip(tmp_path / "a", numbered(5), 2), lambda data: data.pop("mark_time"))
    with pytest.raises(MemopsError, match="has no mark_time"):
        load_clip(tmp_path / "a", "1st")
    clip = load_clip(tmp_path / "a", "1st", needs_mark=False)
    records.write_clip(tmp_path / "b", attrs.evolve(clip, name="b"))
    assert len(clip) == clip.mark == load_clip(tmp_path / "b", "1st", needs_mark=False).mark == 5


def test_keys_are_read_in_any_case(tmp_path):
    write_clip(tmp_path, numbered(5), 2)
    edit(tmp_path, lambda data: data["data"][3].update(ws=1, lr=2))
    clean = load_clip(tmp_path, "1st")
    (tmp_path / "action.json").write_text((tmp_path / "action.json").read_text().upper())
    shouted = load_clip(tmp_path, "1st")
    assert shouted.actions[3].tolist() == [1, 0, 0, 2] and shouted.digest == clean.digest
    edit(tmp_path, lambda data: data["DATA"][3].update(ws=2))
    with pytest.raises(MemopsError, match="frame 3: has ws twice"):
        load_clip(tmp_path, "1st")


@pytest.mark.parametrize("code", [-1, 3, 0.5, None, "w"])
def test_an_unknown_action_code_is_not_taken_for_idle(code, tmp_path):
    edit(write_clip(tmp_path, numbered(5), 2), lambda data: data["data"][1].update(ad=code))
    with pytest.raises(MemopsError, match=f"frame 1: action ad is {code!r}, and must be 0, 1 or 2"):
        load_clip(tmp_path, "1st")


def test_a_prediction_is_a_video_or_a_folder_of_images(tmp_path):
    frames = noise(11)
    video.write(tmp_path / "a/sample.mp4", frames, Fraction(16), lossless=True)
    (tmp_path / "b").mkdir()
    with pytest.raises(MemopsError, match="no images"):
        open_prediction(tmp_path / "b")
    for number, frame in enumerate(frames):
        Image.fromarray(frame.numpy()).save(tmp_path / f"b/{number}.png")
    for name, fps in (("a/sample.mp4", 16), ("a", 16), ("b", 0)):
        found = open_prediction(tmp_path / name)
        assert found.info == video.VideoInfo(11, (33, 47), fps)
        assert torch.equal(torch.stack(list(found.frames(1, 11))), frames[1:])
    before = found.digest
    Image.fromarray(frames[0].numpy()).save(tmp_path / "b/10.png")
    assert open_prediction(tmp_path / "b").digest != before
