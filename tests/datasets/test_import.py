"""`import`: every format, with every choice of axes and units, gives the cameras that saw the frames."""

import json
import re
import tempfile
from pathlib import Path

import footage
import numpy as np
import pytest
import torch
from footage import SIZE, K, imported, pixels, refusal, render, save_images, stroll, warnings
from helpers import mind, numbered, shared
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmarks.datasets import video
from benchmarks.datasets.formats.known import FORMATS
from benchmarks.datasets.formats.poses import PoseOptions, read_poses
from benchmarks.datasets.formats.trajectory import AXES
from benchmarks.datasets.records import load_clip
from benchmarks.importing import agreement
from memops import MemopsError

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
RIGHT, DOWN, FORWARD = np.eye(3)
DIRECTIONS = {
    "opencv": [RIGHT, DOWN, FORWARD],
    "opengl": [RIGHT, -DOWN, -FORWARD],
    "unreal": [FORWARD, RIGHT, -DOWN],
    "ned": [FORWARD, RIGHT, DOWN],
}
"""Where each convention's x, y and z point."""
UNITS = {"m": 1, "cm": 0.01, "mm": 0.001, "0.37": 0.37}


def in_axes(c2w, axes):
    change = np.eye(4)
    change[:3, :3] = DIRECTIONS[axes]
    return c2w @ change.T if axes == "opengl" else change @ c2w @ change.T


def save_array(folder, matrices, form):
    if form == "a line a matrix":
        return footage.save_matrices(folder / "poses.txt", matrices)
    if form == "3×4 a line":
        return footage.save_matrices(folder / "poses.txt", matrices[:, :3])
    if form in ("four lines", "three lines"):
        return footage.save_matrices(
            folder / "poses.txt", matrices[:, : 4 if form == "four lines" else 3].reshape(-1, 4)
        )
    if form == "npy":
        np.save(folder / "poses.npy", matrices)
        return folder / "poses.npy"
    if form == "npz":
        backwards = np.arange(len(matrices))[::-1]
        np.savez(folder / "poses.npz", data=matrices[backwards, :3], inds=backwards)
        return folder / "poses.npz"
    for number, matrix in enumerate(matrices, 1):
        footage.save_matrices(folder / f"poses/frame-{number}.pose.txt", matrix)
    return folder / "poses"


ARRAY_FORMS = ("a line a matrix", "3×4 a line", "four lines", "three lines", "npy", "npz", "a file a frame")
FORMS = {form: "matrices" for form in ARRAY_FORMS} | {
    name: name for name in ("tum", "colmap", "transforms", "realestate10k", "tartanair")
}
FORMS["binary colmap"] = "colmap"


def save(folder, form, c2w, axes="opencv", inverted=False):
    """The file, the flags that read it, and the camera matrix that goes with it."""
    np.savetxt(folder / "K.txt", K)
    flags, given = ["--format", FORMS[form]], ["--axes", axes, "--intrinsics", folder / "K.txt"]
    if form in ARRAY_FORMS:
        matrices = np.linalg.inv(in_axes(c2w, axes)) if inverted else in_axes(c2w, axes)
        return save_array(folder, matrices, form), flags + given + (["--world-to-camera"] if inverted else []), K
    if form == "tum":
        return footage.save_tum(folder / "tum.txt", in_axes(c2w, axes)), flags + given, K
    if form == "tartanair":
        np.savetxt(folder / "pose_left.txt", footage.quaternion_rows(in_axes(c2w, "ned")))
        return folder / "pose_left.txt", flags, np.array([[16.0, 0, 16], [0, 16, 12], [0, 0, 1]])
    if form == "transforms":
        return footage.save_transforms(folder / "transforms.json", c2w), flags, K
    if form == "realestate10k":
        return footage.save_realestate10k(folder / "camera.txt", c2w), flags, K
    return footage.save_colmap(folder / "sparse/0", c2w, binary=form == "binary colmap").parent, flags, K


@pytest.mark.parametrize("form", FORMS)
@settings(seeded, max_examples=8)
@given(
    seed=st.integers(0, 2**32),
    count=st.integers(2, 12),
    axes=st.sampled_from(list(AXES)),
    unit=st.sampled_from(list(UNITS)),
    inverted=st.booleans(),
    as_video=st.booleans(),
)
def test_the_imported_cameras_render_the_imported_frames(
    form, monkeypatch, seed, count, axes, unit, inverted, as_video
):
    monkeypatch.setattr(agreement, "doubts", lambda clip: [])  # slow, and tested apart
    true = stroll(count, seed)
    stored = true.copy()
    stored[:, :3, 3] /= UNITS[unit]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        poses, flags, k = save(folder, form, stored, axes, inverted)
        frames, _ = render(true, k)
        if as_video:
            source = folder / "film.mp4"
            video.write(source, torch.from_numpy(frames), 24, lossless=True)
        else:
            source = save_images(folder / "images", frames)
        clip = imported(source, poses, *flags, "--units", unit, out=folder)
        again, _ = render(clip.cameras.c2w[0].numpy(), footage.pixel_matrix(clip))
        assert len(clip) == count and np.abs(again.astype(int) - pixels(clip)).max() <= 1


def test_by_default_the_context_is_also_a_training_clip(tmp_path, capsys):
    source = save_images(tmp_path / "walk", render(stroll(12))[0])
    poses, flags, _ = save(tmp_path, "tum", stroll(12))
    words = ["import", source, "--poses", poses, *flags, "--caption", "A ball.", "--out", tmp_path]
    save_images(tmp_path / ".draft-of-a-killed-import/0", render(stroll(1))[0])
    assert mind(*words) == 0 and not warnings(capsys) and not list(tmp_path.glob(".draft*"))
    test, train = (load_clip(tmp_path / "1st_data" / split / "walk", "1st") for split in ("test/mem_test", "train"))
    assert (len(test), test.mark, len(train), train.caption) == (12, 8, 8, "A ball.")
    assert np.array_equal(pixels(train), pixels(test)[:8])
    assert mind(*words) == 2 and "is already there" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--format matrices --units m", "Add --axes"),
        ("--format matrices --axes opencv", "does not fix a unit. Add --units"),
        ("--format matrices --axes opencv --units furlong", "--units must be"),
        ("--format matrices --axes opencv --units m --step 1", "Give one of them"),
        ("--format matrices --axes opencv --step -1", "--step must be"),
        ("--format matrices --axes opencv --units m --mark-time 12", "must be from 2 to 11"),
        ("--format matrices --axes opencv --units m --start-time 3", "has no times"),
        ("--format colmap", "has no metric scale"),
        ("--format colmap --units m --axes opengl", "Leave out --axes"),
        ("--format tum --world-to-camera", "Leave out --world-to-camera"),
        ("--format tartanair", "has 16 fields, not 7"),
    ],
)
def test_what_a_format_leaves_open_must_be_stated(flags, cause, tmp_path, capsys):
    source = save_images(tmp_path / "images", render(stroll(12))[0])
    poses = footage.save_matrices(tmp_path / "poses.txt", stroll(12))
    assert cause in refusal(capsys, source, poses, *flags.split(), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_name_cannot_lead_out_of_the_root(tmp_path, capsys):
    assert (
        mind("import", tmp_path / "a.mp4", "--poses", "p", "--format", "tum", "--name", "../x", "--out", tmp_path) == 2
    )
    assert "cannot name a clip" in capsys.readouterr().err


def test_poses_with_no_metric_scale_say_so_and_can_be_scaled_by_their_step(tmp_path, capsys):
    c2w = np.tile(np.eye(4), (9, 1, 1))
    c2w[:, 2, 3] = np.cumsum([0, 0, 0, 0, 0, 0, 2, 2, 3])  # a pause does not shorten the typical step
    source = save_images(tmp_path / "images", [frame.numpy() for frame in numbered(9, SIZE)])
    poses = footage.save_realestate10k(tmp_path / "camera.txt", c2w)
    assert imported(source, poses, "--format", "realestate10k", out=tmp_path).cameras.positions[0, -1, 2] == 7
    assert re.search(r"no metric scale.* 2 m a frame.*--step", warnings(capsys)[0])
    clip = imported(source, poses, "--format", "realestate10k", "--step", 0.1, name="b", out=tmp_path)
    assert clip.cameras.positions[0, -1, 2] == pytest.approx(0.35) and not warnings(capsys)
    footage.save_realestate10k(poses, c2w[:1].repeat(9, 0))
    assert "never moves" in refusal(capsys, source, poses, "--format", "realestate10k", "--step", 1, out=tmp_path)


def test_an_archive_s_names_are_obeyed(tmp_path):
    c2w, path = stroll(3), tmp_path / "a.npz"

    def read(**flags):
        return read_poses(path, PoseOptions(format="matrices", axes="opencv", units="m", **flags), SIZE)

    lens = footage.cameras(c2w).intrinsics[0].numpy()
    for name, k in (("intrinsic", K / [[32], [24], [1]]), ("K", np.stack([K] * 3))):
        np.savez(path, extrinsic=c2w, note=np.array({"needs": "a pickle"}), **{name: k})
        np.testing.assert_allclose(read().c2w, c2w, atol=1e-12)
        np.testing.assert_allclose(read().intrinsics, lens)
    np.savez(path, w2c=np.linalg.inv(c2w))
    with pytest.raises(MemopsError, match="Add --world-to-camera"):
        read()
    np.testing.assert_allclose(read(world_to_camera=True).c2w, c2w, atol=1e-12)
    np.savez(path, w2c=np.linalg.inv(c2w), extrinsics_c2w=c2w)
    np.testing.assert_allclose(read().c2w, c2w, atol=1e-12)
    np.savez(path, left=c2w, right=c2w)
    with pytest.raises(MemopsError, match="left and right could each be"):
        read()


@pytest.mark.parametrize("form", FORMS)
@settings(seeded, max_examples=25)
@given(where=st.floats(0, 1), lost=st.integers(0, 30), junk=st.binary(max_size=6), second=st.booleans())
def test_a_damaged_file_gives_rigid_poses_or_our_own_error(form, where, lost, junk, second):
    with tempfile.TemporaryDirectory() as scratch:
        poses, _, _ = save(Path(scratch), form, stroll(3))
        path = sorted(file for file in poses.rglob("*.*"))[second] if poses.is_dir() else poses
        content = path.read_bytes()
        at = int(where * len(content))
        path.write_bytes(content[:at] + junk + content[at + lost :])
        options = PoseOptions(format=FORMS[form], axes=FORMATS[FORMS[form]].axes or "opencv", units="m")
        try:
            np.testing.assert_allclose(np.linalg.det(read_poses(poses, options, SIZE).c2w), 1, atol=1e-3)
        except MemopsError as error:
            assert scratch in str(error)


@pytest.mark.parametrize(
    ("case", "poses", "flags", "count", "first", "lens"),
    [
        ("colmap-binary", "sparse", "colmap --units m", 11, (-6.5689, 0.1026, 0.2598), (1.0493, 1.3965)),
        ("realestate10k", "poses.txt", "realestate10k", 16, (-0.0464, -0.3268, 0.2789), (0.5077, 0.9025)),
        ("tartanair", "pose.txt", "tartanair", 40, (-27.3014, -3.2294, 8.2574), (0.5, 0.6667)),
    ],
)
def test_real_pose_files_import_as_they_come(case, poses, flags, count, first, lens, tmp_path):
    folder = shared(f"cases/{case}")
    clip = imported(folder / "images", folder / poses, "--format", *flags.split(), out=tmp_path)
    assert len(clip) == count
    assert clip.cameras.positions[0, 0].tolist() == pytest.approx(first, abs=1e-4)
    assert clip.cameras.intrinsics[0, 0].tolist() == pytest.approx([*lens, 0.5, 0.5], abs=1e-4)


def test_the_ten_unreal_moves_go_the_way_their_names_say(tmp_path):
    frames = json.loads(shared("data/unreal-cameras/camera_extrinsics.json").read_text())
    ends = []
    for name in frames["frame0"]:
        (tmp_path / "poses.txt").write_text("\n".join(row[name] for row in frames.values()))
        c2w = read_poses(tmp_path / "poses.txt", PoseOptions(format="matrices", axes="unreal", units="cm"), SIZE).c2w
        end = np.linalg.inv(c2w[0]) @ c2w[-1]
        ends.append([*end[:2, 2], *end[:3, 3]])
    look_right, look_down, right, down, ahead = np.array(ends).T
    assert look_right[0] == pytest.approx(0.340, abs=0.002) and look_right[1] < -0.3
    assert look_down[2] == pytest.approx(-0.173, abs=0.002) and look_down[3] > 0.15
    assert ahead[4] > 0.5 > -0.5 > ahead[5] and down[6] < -0.5 < 0.5 < down[7]
    assert right[8] < -0.5 < 0 < look_right[8] and right[9] > 0.5 > 0 > look_right[9]
