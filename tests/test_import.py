"""`import`: other tools' footage and poses."""

import json
import re

import numpy as np
import pytest
import torch
from helpers import errors, mind, numbered, shared, walk
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation

from benchmarks.datasets import video
from benchmarks.datasets.importers import poses
from benchmarks.datasets.records import load_clip
from memops import MemopsError

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def in_four_formats(folder, c2w, k, size):
    """Writes the same cameras as each tool would, and returns the flags that read them."""
    (fx, fy, cx, cy), w2c, names = k[[0, 1, 0, 1], [0, 1, 2, 2]], np.linalg.inv(c2w), range(1, len(c2w) + 1)
    np.savetxt(folder / "K.txt", k)
    np.savetxt(folder / "matrices.txt", c2w.reshape(-1, 16))
    tum = np.column_stack([np.arange(len(c2w)) / 30, c2w[:, :3, 3], Rotation.from_matrix(c2w[:, :3, :3]).as_quat()])
    np.savetxt(folder / "tum.txt", tum, header="timestamp tx ty tz qx qy qz qw")
    colmap = np.hstack([Rotation.from_matrix(w2c[:, :3, :3]).as_quat(scalar_first=True), w2c[:, :3, 3]])
    lines = [f"{n} {' '.join(map(str, row))} 1 {n}.png\n{'1.5 2.5 -1 ' * (n % 2)}\n" for n, row in zip(names, colmap)]
    (folder / "images.txt").write_text("# Image list with two lines of data per image:\n" + "".join(lines[::-1]))
    (folder / "cameras.txt").write_text(f"1 PINHOLE {size[1]} {size[0]} {fx} {fy} {cx} {cy}\n")
    frames = [
        {"file_path": f"images/{n}", "transform_matrix": (m * [1, -1, -1, 1]).tolist()} for n, m in zip(names, c2w)
    ]
    lens = {"fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy, "w": size[1], "h": size[0]}
    (folder / "transforms.json").write_text(json.dumps(lens | {"frames": frames}))
    given_lens = ["--intrinsics", folder / "K.txt"]
    return {
        "matrices": ["--poses", folder / "matrices.txt", "--axes", "opencv", "--units", "m", *given_lens],
        "tum": ["--poses", folder / "tum.txt", *given_lens],
        "colmap": ["--poses", folder / "images.txt", "--units", "m"],
        "transforms": ["--poses", folder / "transforms.json", "--units", "m"],
    }


@pytest.fixture
def footage(tmp_path):
    (tmp_path / "images").mkdir()
    for number, frame in enumerate(numbered(12), 1):
        Image.fromarray(frame.numpy()).save(tmp_path / f"images/{number}.png")
    c2w, k = walk(12).c2w[0].numpy(), np.array([[30, 0, 23.0], [0, 31, 17], [0, 0, 1]])
    return tmp_path / "images", c2w, k, (32, 48)


@pytest.mark.parametrize("source", ["images", "office"])
def test_four_formats_give_the_same_cameras(source, footage, tmp_path):
    path, c2w, k, size = footage
    if source == "office":
        folder = shared("data/office")
        path, k, size = folder / "video.mp4", np.loadtxt(folder / "K.txt"), (240, 360)
        c2w = np.loadtxt(folder / "poses.txt").reshape(-1, 4, 4)
    for kind, flags in in_four_formats(tmp_path, c2w, k, size).items():
        assert mind("import", path, "--format", kind, *flags, "--name", kind, "--out", tmp_path) == 0
        clip, train = (load_clip(tmp_path / f"1st_data/{split}" / kind, "1st") for split in ("test/mem_test", "train"))
        np.testing.assert_allclose(clip.cameras.c2w[0], c2w, atol=1e-4)
        np.testing.assert_allclose(
            clip.cameras.intrinsics[0, 0] * torch.tensor(size[::-1] * 2), k[[0, 1, 0, 1], [0, 1, 2, 2]]
        )
        assert len(train) == clip.mark == len(c2w) * 2 // 3
    if source == "images":
        assert [round(frame.float().mean().item() / 8) for frame in clip.pixels()] == list(range(12))


def test_the_ten_unreal_moves_go_the_way_their_names_say(tmp_path):
    frames = json.loads(shared("data/unreal-cameras/camera_extrinsics.json").read_text())
    video.write(tmp_path / "video.mp4", numbered(81), 24)
    ends = []
    for name in frames["frame0"]:
        (tmp_path / "poses.txt").write_text("\n".join(re.sub(r"[][]", "", row[name]) for row in frames.values()))
        flags = ["--format", "matrices", "--axes", "unreal", "--units", "cm", "--name", name, "--out", tmp_path]
        assert mind("import", tmp_path / "video.mp4", "--poses", tmp_path / "poses.txt", *flags) == 0
        cameras = load_clip(tmp_path / "1st_data/test/mem_test" / name, "1st").cameras
        end = cameras.relative_to(cameras.take([0])).c2w[0, -1]
        ends.append(torch.cat([end[:2, 2], end[:3, 3]]))
    look_right, look_down, right, down, ahead = torch.stack(ends).T
    assert look_right[0] == pytest.approx(0.340, abs=0.002) and look_right[1] < -0.3
    assert look_down[2] == pytest.approx(-0.173, abs=0.002) and look_down[3] > 0.15
    assert ahead[4] > 0.5 > -0.5 > ahead[5] and down[6] < -0.5 < 0.5 < down[7]
    assert right[8] < -0.5 < 0 < look_right[8] and right[9] > 0.5 > 0 > look_right[9]


@pytest.mark.parametrize(
    ("separator", "point", "newline", "encoding", "header"),
    [
        (" ", ".", "\r\n", "utf-8-sig", ""),
        ("\t", ".", "\r\n", "utf-16", ""),
        (",", ".", "\r\n", "cp1252", "Zeit,x,y,Höhe,qx,qy,qz,qw\n"),
        (";", ",", "\r\n", "cp1252", "t;x;y;z;qx;qy;qz;qw\n"),
        (", ", ".", "\r", "utf-8", "# 位姿\n\n"),
    ],
)
def test_pose_files_as_editors_and_spreadsheets_save_them(
    footage, tmp_path, separator, point, newline, encoding, header
):
    in_four_formats(tmp_path, *footage[1:])
    lines = (separator.join(f"{x:.9f}".replace(".", point) for x in row) for row in np.loadtxt(tmp_path / "tum.txt"))
    (tmp_path / "saved.csv").write_text(header + "\n".join(lines), encoding, newline=newline)
    np.testing.assert_allclose(poses.read_tum(tmp_path / "saved.csv").c2w, footage[1], atol=1e-7)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--units", "m"], "Add --axes"),
        (["--axes", "opencv"], "Add --units"),
        (["--axes", "opencv", "--units", "m", "--name", "../../outside"], "cannot name a clip"),
        (["--axes", "opencv", "--units", "m", "--mark-time", 12], "must be from 2 to 11"),
    ],
)
def test_what_a_format_leaves_open_must_be_stated(footage, tmp_path, capsys, flags, cause):
    in_four_formats(tmp_path, *footage[1:])
    words = [footage[0], "--poses", tmp_path / "matrices.txt", "--format", "matrices", *flags]
    assert mind("import", *words, "--out", tmp_path / "out") == 2
    assert cause in errors(capsys)[0] and not (tmp_path / "out").exists()


def test_a_header_decides_the_columns_and_an_error_cell_is_no_comment(tmp_path):
    def read(text):
        (tmp_path / "poses.csv").write_text(text)
        return poses.read_tum(tmp_path / "poses.csv").c2w

    plain = read("0 1 2 3 0.6 0 0 0.8")
    np.testing.assert_array_equal(read("# timestamp tx ty tz qw qx qy qz\n0 1 2 3 0.8 0.6 0 0"), plain)
    np.testing.assert_array_equal(read("file,QW,QX,QY,QZ,time,x,y,z\na.png,0.8,0.6,0,0,0,1,2,3"), plain)
    with pytest.raises(MemopsError, match="another order"):
        read("stamp,px,py,pz,qw,qx,qy,qz\n0,1,2,3,0.8,0.6,0,0")
    with pytest.raises(MemopsError, match="line 2: '#N/A' is not a finite number"):
        read("0,1,2,3,0,0,0,1\n#N/A,1,2,3,0,0,0,1")


READERS = {
    "matrices.txt": lambda path: poses.read_matrices(path, "opencv", False),
    "tum.txt": poses.read_tum,
    "images.txt": poses.read_colmap,
    "transforms.json": lambda path: poses.read_transforms(path, (32, 48)),
}


@seeded
@given(st.integers(0, 2**32), st.integers(1, 12), st.sampled_from([1e-3, 1, 1e5]))
def test_any_poses_survive_each_format(footage, tmp_path, seed, count, spread):
    rng, c2w = np.random.default_rng(seed), np.tile(np.eye(4), (count, 1, 1))
    c2w[:, :3, :3], c2w[:, :3, 3] = Rotation.random(count, rng=rng).as_matrix(), rng.normal(0, spread, (count, 3))
    in_four_formats(tmp_path, c2w, *footage[2:])
    for name, read in READERS.items():
        np.testing.assert_allclose(read(tmp_path / name).c2w, c2w, atol=1e-8)


@seeded
@given(st.sampled_from(list(READERS)), st.floats(0, 1), st.integers(0, 30), st.binary(max_size=6))
def test_a_damaged_file_gives_rigid_poses_or_our_own_error(footage, tmp_path, name, where, lost, junk):
    in_four_formats(tmp_path, *footage[1:])
    content = (tmp_path / name).read_bytes()
    at = int(where * len(content))
    (tmp_path / name).write_bytes(content[:at] + junk + content[at + lost :])
    try:
        np.testing.assert_allclose(np.linalg.det(READERS[name](tmp_path / name).c2w), 1, atol=1e-3)
    except MemopsError as error:
        assert name in str(error)
