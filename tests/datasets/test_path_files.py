"""Camera paths and lenses in the forms that other tools ship, as `generate` and `import` both read them."""

import json
import tempfile
from pathlib import Path

import footage
import numpy as np
import pytest
import torch
from footage import SIZE, imported, refusal, render, save_images, stroll, warnings
from helpers import ROOT, errors, mind, numbered, small_model, write_clip
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation

from benchmarks.commands.camera_path import Journey, as_clip
from benchmarks.datasets import video
from benchmarks.datasets.formats.known import FORMATS
from benchmarks.datasets.formats.lenses import read_lenses
from benchmarks.datasets.formats.poses import PoseOptions, read_poses
from benchmarks.importing import agreement
from benchmarks.planning.resolver import resolve
from memops import Cameras, MemopsError, harness

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
K = np.array([[260.0, 0, 160], [0, 260, 120], [0, 0, 1]])
"""For frames ten times the size of the tests' own."""
SMALL_K = K / [[10], [10], [1]]
LENS = [260 / 320, 260 / 240, 0.5, 0.5]
OPENCV = {"format": "matrices", "axes": "opencv", "units": "m"}
IMAGE = np.zeros((*SIZE, 3), np.uint8)


def in_unreal(c2w):
    """Columns forward, right and up, and the position in centimetres, in a world whose z is up."""
    right, down, forward, position = np.moveaxis(c2w[:, [2, 0, 1]] * [[1], [1], [-1]], 2, 0)
    return np.stack([forward, right, -down, 100 * position], 2)


def rotator(matrix):
    """Unreal's roll, pitch and yaw: the pitch lifts the nose, the yaw turns it right, and the roll drops the right."""
    forward, right, up = matrix.T[:3]
    return np.degrees(
        [np.arctan2(-right[2], up[2]), np.arcsin(forward[2]), np.arctan2(forward[1], forward[0])]
    ).tolist()


def dump(path, content):
    path.write_text(json.dumps(content))
    return path


def save(folder, form, c2w):
    """Write a path as each tool does. Return the file, the options that it needs, and whether it holds a lens."""
    json_file, opengl = folder / "path.json", c2w * [1, -1, -1, 1]
    match form:
        case "matrices":
            return footage.save_matrices(folder / "poses.txt", c2w), OPENCV, False
        case "a JSON list":
            return dump(json_file, c2w.tolist()), OPENCV, False
        case "JSON arrays":
            content = {"w2c": np.linalg.inv(c2w).tolist(), "intrinsics": [SMALL_K.tolist()] * len(c2w), "fps": 24}
            return dump(json_file, content), OPENCV | {"world_to_camera": True}, True
        case "Gaussian splatting":
            lens = {"width": 320, "height": 240, "fx": 260, "fy": 260}
            frames = [
                {"img_name": f"{i}", "position": m[:3, 3].tolist(), "rotation": m[:3, :3].tolist(), **lens}
                for i, m in enumerate(c2w)
            ]
            return dump(json_file, frames[::-1]), OPENCV, True
        case "LingBot-World":
            np.save(folder / "poses.npy", c2w)
            np.save(folder / "intrinsics.npy", [[260, 260, 160, 120]] * len(c2w))
            return folder, OPENCV, True
        case "tum":
            return footage.save_tum(folder / "log.txt", c2w), {"format": "tum"}, False
        case "colmap":
            return footage.save_colmap(folder, c2w, k=SMALL_K), {"format": "colmap", "units": "m"}, True
        case "transforms":
            return footage.save_transforms(json_file, c2w, SMALL_K), {"units": "m"}, True
        case "realestate10k":
            return footage.save_realestate10k(folder / "a.txt", c2w, SMALL_K), {"format": "realestate10k"}, True
        case "tartanair":
            np.save(folder / "a.npy", footage.quaternion_rows(c2w[:, [2, 0, 1, 3]][:, :, [2, 0, 1, 3]]))
            return folder / "a.npy", {"format": "tartanair"}, False
        case "llff":
            right, down, forward, position = np.moveaxis(c2w[:, :3], 2, 0)
            poses = np.stack([down, right, -forward, position, np.tile([240, 320, 260], (len(c2w), 1))], 2)
            np.save(folder / "poses_bounds.npy", np.hstack([poses.reshape(-1, 15), [[0.5, 9]] * len(c2w)]))
            return folder / "poses_bounds.npy", {"units": "m"}, True
        case "spatialvid":
            np.save(folder / "poses.npy", footage.quaternion_rows(np.linalg.inv(c2w)))
            np.save(folder / "intrinsics.npy", [LENS] * len(c2w))
            (folder / "indexes.txt").write_text("# total\n" + "".join(f"{i} {i}\n" for i in range(len(c2w))))
            return folder / "poses.npy", {}, True
        case "nerfstudio":
            fov = float(np.degrees(2 * np.arctan(120 / 260)))
            frames = [{"camera_to_world": m.ravel().tolist(), "fov": fov, "aspect": 1} for m in opengl]
            top = {"keyframes": [{"matrix": str(np.eye(4).ravel().tolist()), "fov": 50}], "camera_type": "perspective"}
            content = top | {"render_height": 240, "render_width": 320, "camera_path": frames}
            return dump(json_file, content), {"units": "m"}, True
        case "worldplay":
            frames = {str(i): {"extrinsic": m.tolist(), "K": K.tolist()} for i, m in enumerate(c2w)}
            return dump(json_file, dict(sorted(frames.items()))), {}, True
        case "recammaster":
            rows = [zip(m.T.tolist(), (0, 0, 0, 1)) for m in in_unreal(c2w)]
            texts = ["".join(f"[{x} {y} {z} {w}] " for (x, y, z), w in matrix) for matrix in rows]
            frames = {f"frame{i}": {"cam01": texts[0], "cam02": text} for i, text in enumerate(texts)}
            return dump(json_file, frames), {"camera": "cam02"}, False
        case "context-as-memory":
            frames = [{"position": m[:, 3].tolist(), "rotation": rotator(m), "scale": [1] * 3} for m in in_unreal(c2w)]
            return dump(json_file, {"CineCameraActor": dict(enumerate(frames))}), {"angles": "roll-pitch-yaw"}, False
        case "mind":
            frames = [
                {"time": i, "actor_pos": dict(zip("xyz", m[:, 3].tolist())), "actor_rpy": dict(zip("xyz", rotator(m)))}
                for i, m in enumerate(in_unreal(c2w))
            ]
            return dump(json_file, {"mark_time": 1, "data": frames}), {}, False
    raise AssertionError(f"no test writes the format {form}")


FORMS = [*FORMATS, "a JSON list", "JSON arrays", "Gaussian splatting", "LingBot-World"]
SPEC = resolve("cpu", {})


def planned(image=IMAGE, **asked):
    return as_clip(Journey(image=image, **asked), SPEC)


def lens_of(clip):
    return clip.cameras.intrinsics[0, -1].tolist()


def flags(options):
    return [f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}") for key, value in options.items()]


@pytest.fixture(autouse=True)
def no_motion_check(monkeypatch):
    monkeypatch.setattr(agreement, "doubts", lambda clip: [])


@pytest.mark.parametrize("form", FORMS)
@settings(seeded, max_examples=6)
@given(seed=st.integers(0, 2**32), count=st.integers(2, 13))
def test_a_random_path_comes_back_from_each_format(form, seed, count):
    c2w = stroll(count, seed, speed=4)
    with tempfile.TemporaryDirectory() as scratch:
        path, options, has_lens = save(Path(scratch), form, c2w)
        clip = planned(path=path, **options)
    np.testing.assert_allclose(clip.cameras.c2w[0], np.linalg.inv(c2w[0]) @ c2w, atol=1e-9)
    assert lens_of(clip) == pytest.approx(LENS if has_lens else [0.5, 2 / 3, 0.5, 0.5])


@pytest.mark.parametrize("form", FORMS)
def test_import_reads_each_format_as_generate_does(form, tmp_path):
    (tmp_path / "poses").mkdir()
    path, options, has_lens = save(tmp_path / "poses", form, stroll(3))
    clip = imported(save_images(tmp_path / "images", [IMAGE] * 3), path, *flags(options), out=tmp_path)
    np.testing.assert_allclose(clip.cameras.c2w[0], stroll(3), atol=1e-9)
    assert lens_of(clip) == pytest.approx(LENS if has_lens else [0.5, 2 / 3, 0.5, 0.5])


@pytest.mark.parametrize("form", FORMS)
@settings(seeded, max_examples=20)
@given(
    which=st.integers(0, 2),
    where=st.floats(0, 1),
    lost=st.sampled_from([0, 1, 5, 30, 10**6]),
    junk=st.binary(max_size=4) | st.sampled_from([b"null", b"NaN", b'"', b"-", b"1e999", b"[]", b"{}", b"0"]),
)
def test_a_cut_or_garbled_file_gives_cameras_or_an_error_that_names_it(form, which, where, lost, junk):
    with tempfile.TemporaryDirectory() as scratch:
        path, options, _ = save(Path(scratch), form, stroll(3))
        files = sorted(Path(scratch).iterdir())
        content = (file := files[which % len(files)]).read_bytes()
        at = int(where * len(content))
        file.write_bytes(content[:at] + junk + content[at + lost :])
        try:
            planned(path=path, **options).cameras.check()
        except MemopsError as error:
            assert scratch in str(error)


def test_the_manual_lists_every_format():
    manual = (ROOT / "docs/footage.md").read_text(encoding="utf-8")
    assert [name for name in FORMATS if f"\n| `{name}` |" not in manual] == []


@pytest.mark.parametrize(
    ("form", "changed", "said"),
    [
        ("recammaster", {"camera": None}, "Add --camera cam01|cam02"),
        ("recammaster", {"camera": "cam11"}, "It has cam01, cam02"),
        ("recammaster", {"units": "m"}, "always has a unit of 0.01 m"),
        ("context-as-memory", {"angles": None}, "Add --angles roll-pitch-yaw|pitch-roll-yaw"),
        ("llff", {"units": None}, "Add --units"),
        ("a JSON list", {"axes": None}, "Add --axes opencv|opengl|unreal|ned"),
        ("JSON arrays", {"world_to_camera": False}, "Add --world-to-camera"),
        ("tum", {"format": None}, "--format matrices|tum"),
        ("tartanair", OPENCV, "--format tum|tartanair|spatialvid"),
    ],
)
def test_what_a_file_leaves_open_is_asked_for_with_the_choices(form, changed, said, tmp_path):
    path, options, _ = save(tmp_path, form, stroll(3))
    with pytest.raises(MemopsError) as refused:
        planned(path=path, **options | changed)
    assert said in str(refused.value)


def test_angles_need_no_flag_on_level_ground_and_take_either_order(tmp_path):
    def last_gaze(rotation, **options):
        frames = [{"position": [0, 0, 0], "rotation": angles, "scale": [1] * 3} for angles in ([0] * 3, rotation)]
        path = dump(tmp_path / "a.json", {"CineCameraActor": dict(enumerate(frames))})
        return planned(path=path, **options).cameras.c2w[0, -1, :3, 2].tolist()

    assert last_gaze([0, 0, 90]) == pytest.approx([1, 0, 0])
    assert last_gaze([30, 0, 0], angles="pitch-roll-yaw") == pytest.approx([0, -0.5, 0.75**0.5])


def test_poses_of_every_few_frames_are_interpolated(tmp_path, capsys):
    c2w = np.tile(np.eye(4), (9, 1, 1))
    c2w[:, :3, :3] = Rotation.from_euler("y", np.arange(9)[:, None], degrees=True).as_matrix()
    c2w[:, 2, 3] = 0.1 * np.arange(9)
    video.write(source := tmp_path / "a.mp4", numbered(9, SIZE), 24)
    path, _, _ = save(tmp_path, "spatialvid", c2w[::4])
    (tmp_path / "indexes.txt").write_text("0 0\n1 4\n2 8\n")
    np.testing.assert_allclose(imported(source, path, out=tmp_path).cameras.c2w[0], c2w, atol=1e-9)
    path, _, _ = save(tmp_path, "worldplay", c2w[::4])
    assert "add --frames-per-pose 4" in refusal(capsys, source, path, out=tmp_path)
    np.testing.assert_allclose(planned(path=path, frames_per_pose=4).cameras.c2w[0], c2w, atol=1e-9)


def test_a_path_s_own_keys_are_given_to_the_model(tmp_path):
    path, _, _ = save(tmp_path, "mind", stroll(3))
    content = json.loads(path.read_text())
    content["data"][2]["ad"] = 2
    assert planned(path=dump(path, content)).actions.tolist() == [[0] * 4, [0] * 4, [0, 2, 0, 0]]


@pytest.mark.parametrize("size", [(64, 36), (36, 36), (18, 64)])
def test_a_lens_of_another_shape_keeps_pixels_square(size, tmp_path, capsys):
    path, options, _ = save(tmp_path, "realestate10k", stroll(3))
    for asked in (options | {"path": path}, {"path": Cameras.from_c2w(stroll(3), LENS)}):
        fx, fy, cx, cy = lens_of(planned(np.zeros((*size, 3), np.uint8), **asked))
        assert fx * size[1] == pytest.approx(fy * size[0]) and (cx, cy) == (0.5, 0.5)
        assert min(fx / LENS[0], fy / LENS[1]) == pytest.approx(1) and "is cropped" in warnings(capsys)[-1]


def test_a_lens_file_serves_keys_and_paths_at_a_stated_size_or_its_own(tmp_path):
    np.savetxt(lens := tmp_path / "K.txt", K)
    assert lens_of(planned(keys="w", intrinsics=lens)) == pytest.approx(LENS)
    stated = planned(path=stroll(3), intrinsics=lens, intrinsics_size="400x300")
    assert lens_of(stated) == pytest.approx([0.65, 260 / 300, 0.4, 0.4])
    lens.write_text("0.6 0.8 0.4 0.4")  # shares of the frame fit any size, so this one is off its centre
    assert lens_of(planned(keys="w", intrinsics=lens)) == [0.6, 0.8, 0.4, 0.4]


COEFFICIENTS = [-0.25, 0.07, 0.004, -0.003]
LENS_FILES = {
    "sensor.yaml": f"%YAML:1.0\nresolution: [320, 240]\ncamera_model: pinhole\nintrinsics: [260, 260, 160, 120] #fu\n"
    f"distortion_model: radial-tangential\ndistortion_coefficients: {COEFFICIENTS}\n",
    "kalibr.yaml": f"cam0:\n  intrinsics: [260, 260, 160, 120]\n  distortion_coeffs: {COEFFICIENTS}\n"
    "  distortion_model: radtan\n  resolution: [320, 240]\n",
    "opencv.yml": f"%YAML:1.0\n---\nimage_width: 320\nimage_height: 240\ncamera_matrix: !!opencv-matrix\n  rows: 3\n"
    f"  data: {K.ravel().tolist()}\ndistortion_coefficients: !!opencv-matrix\n  data: {[*COEFFICIENTS, 0]}\n",
    "open3d.json": json.dumps(
        {"width": 320, "height": 240, "intrinsic_matrix": K.T.ravel().tolist(), "D": COEFFICIENTS}
    ),
    "table.csv": "p2,p1,k2,k1,fx,fy,cx,cy\n-0.003,0.004,0.07,-0.25,26,26,16,12\n",
}


@pytest.mark.parametrize("name", LENS_FILES)
def test_calibration_files_give_their_lens_and_its_distortion(name, tmp_path):
    (tmp_path / name).write_text(LENS_FILES[name])
    lenses = read_lenses(tmp_path / name, SIZE)
    assert lenses.intrinsics.tolist() == [LENS] and lenses.distortion.tolist() == [[*COEFFICIENTS, 0, 0, 0, 0, 0]]


def seen_through(k1, k2, p1, p2, c2w):
    """Frames and depth through Brown's model, which is inverted here by iteration. They are 96×128."""
    v, u = np.mgrid[:96, :128] + 0.5
    x, y = bent = np.stack([u - 64, v - 48]) / 104
    for _ in range(40):
        r2 = x * x + y * y
        shift = np.stack([2 * p1 * x * y + p2 * (r2 + 2 * x * x), p1 * (r2 + 2 * y * y) + 2 * p2 * x * y])
        x, y = (bent - shift) / (1 + k1 * r2 + k2 * r2 * r2)
    return footage.trace(c2w, np.stack([x, y, np.ones_like(x)]))


@pytest.mark.parametrize(("form", "k1"), [("colmap", -0.25), ("transforms", 0.2), ("euroc", -0.25)])
def test_frames_and_depth_are_undistorted_and_a_body_s_poses_are_mounted(form, k1, tmp_path):
    c2w, distortion, k = stroll(3), [k1, *COEFFICIENTS[1:]], K * [[0.4], [0.4], [1]]
    frames, depth = seen_through(*distortion, c2w)
    source, words = save_images(tmp_path / "cam0/data", frames), ["--format", form, "--units", "m"]
    if form == "colmap":
        path = footage.save_colmap(tmp_path, c2w, k=k, size=(96, 128), model=("OPENCV", 4), distortion=distortion)
    elif form == "transforms":
        named = dict(zip(("k1", "k2", "p1", "p2"), distortion))
        path = footage.save_transforms(tmp_path / "transforms.json", c2w, k, (96, 128), **named)
    else:
        camera, marker = stroll(2, seed=5, speed=9)
        (tmp_path / "vicon0").mkdir()
        for folder, mount, rest in (("cam0", camera, LENS_FILES["sensor.yaml"]), ("vicon0", marker, "")):
            (tmp_path / folder / "sensor.yaml").write_text(f"{rest}T_BS:\n  data: {mount.ravel().tolist()}\n")
        rows = footage.quaternion_rows(c2w @ np.linalg.inv(camera) @ marker)[:, [0, 1, 2, 6, 3, 4, 5]]
        titles = "timestamp,p_RS_R_x [m],p_RS_R_y [m],p_RS_R_z [m],q_RS_w [],q_RS_x [],q_RS_y [],q_RS_z []"
        path, words = tmp_path / "vicon0/data.csv", ["--format", "tum"]
        np.savetxt(path, np.column_stack([np.arange(3), rows]), delimiter=",", header=titles)
    np.save(tmp_path / "depth.npy", depth)

    clip = imported(source, path, *words, "--depth", tmp_path / "depth.npy", out=tmp_path)
    np.testing.assert_allclose(clip.cameras.c2w[0], c2w, atol=1e-9)
    pinhole, true_depth = render(c2w, footage.pixel_matrix(clip), (96, 128))
    assert np.abs(footage.pixels(clip).astype(int) - pinhole).max() <= 6 < np.abs(frames.astype(int) - pinhole).mean()
    np.testing.assert_allclose(torch.stack(list(clip.footage.depth())), true_depth, rtol=0.015)
    start = planned(source / "0.png", path=path, format=words[1], units="m")
    assert torch.equal(start.context()[0], clip.context()[0]) and lens_of(start) == pytest.approx(lens_of(clip))


@pytest.mark.parametrize("lines_a_pose", [1, 4])
def test_a_path_past_the_limit_is_refused_before_its_numbers_are_read(lines_a_pose, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.datasets.formats.trajectory.MAX_FRAMES", 5)
    np.savetxt(path := tmp_path / "poses.txt", stroll(5).reshape(5 * lines_a_pose, -1))
    assert len(read_poses(path, PoseOptions(**OPENCV), SIZE).c2w) == 5
    path.write_text(path.read_text() + "1 damaged\n" * lines_a_pose)
    for asked in (OPENCV | {"path": path}, {"path": stroll(6)}, {"path": save(tmp_path, "mind", stroll(6))[0]}):
        with pytest.raises(MemopsError, match="6 poses is over the limit of 5"):
            planned(**asked)


def test_a_dry_run_draws_and_describes_the_path_and_needs_no_model(tmp_path, capsys):
    Image.fromarray(IMAGE).save(tmp_path / "start.png")
    words = ["generate", "--image", tmp_path / "start.png", "--keys", "w*5,left*6,w*2", "--out", tmp_path / "a.mp4"]
    assert mind(*words, "--dry-run", "--fov", 60) == 0
    said = capsys.readouterr().out
    assert "14 frames, which move 1.4 m and turn 90°" in said and "1 m ahead, 0.4 m left" in said
    assert "looks 90° left" in said and "60° wide and 47° high" in said
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a-path.svg", "start.png"]
    assert mind(*words) == 2 and "needs a --checkpoint" in errors(capsys)[0]


def test_a_clip_to_generate_from_needs_no_frames_after_its_mark(tmp_path):
    clip, model = write_clip(tmp_path / "clip", numbered(7), mark=3), small_model("recent")
    whole = harness.generate(model, clip=clip, out=tmp_path / "whole.mp4")
    video.write(clip / "video.mp4", list(video.read(clip / "video.mp4", 0, 3)), 24, lossless=True)
    made = harness.generate(model, clip=clip, out=tmp_path / "a.mp4")
    assert len(made.frames()) == 4 and torch.equal(made.frames(), whole.frames())


def test_files_as_they_are_pasted_or_renamed_on_windows(tmp_path):
    (lens := tmp_path / "sensor.yaml").write_text(f"```yaml\n# Caméra\n{LENS_FILES['sensor.yaml']}```", "cp1252")
    assert read_lenses(lens, SIZE).intrinsics.tolist() == [LENS]
    path, options, _ = save(tmp_path, "colmap", stroll(3))
    for name in ("images", "cameras"):
        (path / f"{name}.txt").rename(path / f"{name}.TXT")
    assert lens_of(planned(path=path, **options)) == pytest.approx(LENS)
