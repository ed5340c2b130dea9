"""`import --depth`: other tools' files, and depth that is not the colour camera's."""

import shutil

import footage
import numpy as np
import OpenEXR
import pytest
import torch
from footage import MATRICES, imported, refusal, render, save_images, stroll, warnings

from benchmarks.importing import agreement

C2W = stroll(3)
FRAMES, DEPTH = render(C2W)
MILLIMETRES = (DEPTH * 1000).round().astype(np.uint16)


@pytest.fixture
def words(tmp_path, monkeypatch):
    monkeypatch.setattr(agreement, "doubts", lambda clip: [])
    source = save_images(tmp_path / "seq", FRAMES, [f"frame-{number:06}.color.png" for number in range(3)])
    return [source, footage.save_matrices(tmp_path / "poses.txt", C2W), *MATRICES, "--depth"]


def save_exr(folder):
    folder.mkdir()
    for number, values in enumerate(DEPTH):
        OpenEXR.File({}, {"Z": values.astype(np.float16)}).write(str(folder / f"{number:05}.exr"))
    return folder


@pytest.mark.parametrize("form", ["a zip of EXR", "a folder of EXR", "float32 in RGBA", "npz"])
def test_depth_is_read_as_its_tools_store_it(form, words, tmp_path):
    path = tmp_path / "depth"
    if form == "npz":
        np.savez(path := tmp_path / "scene.npz", images=FRAMES, depths=DEPTH)
    elif form == "float32 in RGBA":
        blue, green, red, alpha = np.moveaxis(DEPTH.astype("<f4")[..., None].view(np.uint8), 3, 0)
        save_images(path, np.stack([red, green, blue, alpha], 3))
    elif save_exr(path) and form == "a zip of EXR":
        path = shutil.make_archive(path, "zip", path)
    maps = imported(*words, path, out=tmp_path).footage.depth()
    np.testing.assert_allclose(torch.stack(list(maps)), DEPTH, rtol=1e-3)


def test_depth_that_cannot_be_read_is_refused_with_its_true_cause(words, tmp_path, capsys):
    pictures = save_images(tmp_path / "pictures", np.full((3, 24, 32, 4), 255, np.uint8))
    assert "8 bits a channel" in refusal(capsys, *words, pictures, out=tmp_path)
    damaged = save_exr(tmp_path / "depth") / "00001.exr"
    damaged.write_bytes(damaged.read_bytes()[:-40])
    archive = shutil.make_archive(damaged.parent, "zip", damaged.parent)
    assert "depth.zip/00001.exr: is cut off" in refusal(capsys, *words, archive, out=tmp_path)


@pytest.mark.parametrize(("name", "columns"), [("frame-{:06}.depth.png", 32), ("{}.png", 26)])
def test_another_sensor_s_depth_is_left_out(name, columns, words, tmp_path, capsys):
    maps = save_images(tmp_path / "depth", MILLIMETRES[..., :columns], [name.format(number) for number in range(3)])
    words += [maps, "--depth-units", "mm"]
    assert imported(*words, out=tmp_path).footage.depth() is None and "not registered" in warnings(capsys)[0]
    assert imported(*words, "--depth-registered", name="b", out=tmp_path).footage.depth() is not None


def test_registered_maps_beside_the_sensor_s_own_are_preferred(words, tmp_path):
    for suffix, maps in (("png", MILLIMETRES // 2), ("proj.png", MILLIMETRES)):
        save_images(words[0], maps, [f"frame-{number:06}.depth.{suffix}" for number in range(3)])
    maps = imported(*words, words[0], "--depth-units", "mm", out=tmp_path).footage.depth()
    np.testing.assert_allclose(torch.stack(list(maps)), DEPTH, atol=3e-3)
