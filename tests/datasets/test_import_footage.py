"""`import`: frames, lenses and depth as real tools leave them, and which pose goes with which frame."""

import json
from fractions import Fraction

import av
import footage
import numpy as np
import pytest
import torch
from footage import MATRICES, SIZE, K, imported, pixels, refusal, render, save_images, stroll, warnings
from helpers import errors, mind, rows
from PIL import ExifTags, Image

from benchmarks.datasets import video
from benchmarks.datasets.formats import order
from benchmarks.datasets.records import load_clip
from benchmarks.importing import agreement

C2W = stroll(12)
FRAMES, DEPTH = render(C2W)
TUM = ["--format", "tum", "--fov", 65]
COLMAP = ["--format", "colmap", "--units", "m"]


@pytest.fixture(autouse=True)
def no_motion_check(monkeypatch):
    """It is slow, and tested apart."""
    monkeypatch.setattr(agreement, "doubts", lambda clip: [])


@pytest.fixture
def poses(tmp_path):
    return footage.save_matrices(tmp_path / "poses.txt", C2W)


def check(clip, kept=slice(None), tolerance=1e-6):
    assert np.array_equal(pixels(clip), FRAMES[kept])
    np.testing.assert_allclose(clip.cameras.c2w[0], C2W[kept], atol=tolerance)


def film(path, frames=FRAMES, codec="libx264rgb", layout="rgb24", stamps=None, **tags):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=24, options={"crf": "0"} if "264" in codec else {})
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *frames.shape[1:3], layout
        for name, value in tags.items():
            setattr(encoder, name, value)
        for number, values in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(values, format="rgba" if values.shape[2] == 4 else "rgb24")
            frame.pts, frame.time_base = number if stamps is None else stamps[number], Fraction(1, 24)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    "names",
    [
        ["100.0", "100.05", "100.1", "100.15", "100.4", "101.0"],
        ["9.990000", "10.000000", "10.010000"],
        ["v1.10_9.05", "v1.10_9.1", "v1.10_9.15"],
        ["frame2", "frame10", "frame100"],
        ["take1.8", "take1.9", "take1.10", "take1.11"],
        ["1403636579763555584", "1403636579763555585"],
    ],
)
def test_files_go_by_the_numbers_in_their_names(names):
    assert order.in_order(names[::-1], lambda name: f"{name}.png") == names


def test_images_named_by_time_come_in_time_order(tmp_path):
    times = [round(100 + 0.05 * number, 2) for number in range(12)]
    names = [f"{time}.png" for time in times]
    source = save_images(tmp_path / "rgb", FRAMES, names)
    check(imported(source, footage.save_tum(tmp_path / "log.txt", C2W, times), *TUM, out=tmp_path))
    check(imported(source, footage.save_colmap(tmp_path / "sparse", C2W, names), *COLMAP, name="b", out=tmp_path))


@pytest.mark.parametrize(
    ("start", "name", "log_unit"),
    [
        (1000, "{:.6f}", 1),
        (0, "{:.6f}", 1000),
        (1403636579, "{:.9f}", 1e9),
        (1403636579, "nanoseconds", 1),
        (0, "nanoseconds", 1),
    ],
)
def test_a_log_at_its_own_rate_is_interpolated(start, name, log_unit, tmp_path, capsys):
    times = start + np.arange(12) / 30
    names = [f"{round(time * 1e9) if name == 'nanoseconds' else name.format(time)}.png" for time in times]
    log = footage.save_tum(tmp_path / "log.txt", stroll(40, speed=0.3), (start + np.arange(40) / 100) * log_unit)
    check(imported(save_images(tmp_path / "rgb", FRAMES, names), log, *TUM, out=tmp_path), tolerance=2e-4)
    assert not warnings(capsys)


def test_times_on_another_clock_are_paired_only_if_one_offset_explains_them(tmp_path, capsys):
    times = np.cumsum([0, 1, 1, 3, 1, 1, 2, 1, 1, 1, 4, 1]) / 30
    source = save_images(tmp_path / "rgb", FRAMES, [f"{100 + time:.6f}.png" for time in times])
    log = footage.save_tum(tmp_path / "log.txt", C2W, times)  # a thousandth of the names' times falls inside this log
    check(imported(source, log, *TUM, out=tmp_path))
    footage.save_tum(log, C2W, 5000 + np.arange(12) / 30)
    assert "no one offset" in refusal(capsys, source, log, *TUM, out=tmp_path)
    check(imported(source, log, *TUM, "--in-order", name="b", out=tmp_path))


def test_frames_outside_the_log_or_in_its_gaps_are_left_out(tmp_path, capsys):
    source = save_images(tmp_path / "rgb", FRAMES, [f"{1000 + number / 30:.6f}.png" for number in range(12)])
    late = footage.save_tum(tmp_path / "log.txt", stroll(17)[5:], 1000 + np.arange(5, 17) / 30)
    np.savetxt(tmp_path / "keys.txt", np.eye(12, 4, k=-6))
    clip = imported(source, late, *TUM, "--actions", tmp_path / "keys.txt", out=tmp_path)
    check(clip, slice(5, None), 1e-5)
    assert "5 of 12 frames are outside the log" in warnings(capsys)[0] and clip.actions[1].tolist() == [1, 0, 0, 0]

    kept = [0, 1, 2, 9, 10, 11]
    gapped = footage.save_tum(late, C2W[kept], 1000 + np.array(kept) / 30)
    check(imported(source, gapped, *TUM, name="b", out=tmp_path), kept, 1e-5)
    assert "6 of 12 frames" in warnings(capsys)[0]
    rounded = footage.save_tum(late, C2W, 1000 + np.arange(12) // 6 / 3)
    assert "only 2 different times" in refusal(capsys, source, rounded, *TUM, out=tmp_path)


def test_a_video_is_matched_by_its_own_times_from_a_stated_start(tmp_path, capsys):
    kept = [0, 1, 3, 4, 8, 11]
    source = film(tmp_path / "phone.mp4", FRAMES[kept], stamps=kept)
    log = footage.save_tum(tmp_path / "log.txt", C2W, 50 + np.arange(12) / 24)
    assert "--start-time" in refusal(capsys, source, log, *TUM, out=tmp_path)
    assert "poses of" in refusal(capsys, source, log, *TUM, "--start-time", 0, out=tmp_path)
    check(imported(source, log, *TUM, "--start-time", 50, out=tmp_path), kept)


def test_realestate10k_s_times_pick_its_frames_from_the_whole_video(tmp_path):
    path = footage.save_realestate10k(tmp_path / "a.txt", C2W[3:9], times=(np.arange(3, 9) / 24 * 1e6).round())
    check(imported(film(tmp_path / "a.mp4"), path, "--format", "realestate10k", out=tmp_path), slice(3, 9), 1e-5)


def test_whole_times_number_the_frames_only_if_they_span_the_video(tmp_path, capsys):
    keyframes = np.array([0, 2, 4, 6, 8, 11])
    source, log = film(tmp_path / "a.mp4"), footage.save_tum(tmp_path / "log.txt", C2W[keyframes], keyframes)
    check(imported(source, log, *TUM, out=tmp_path), tolerance=0.01)
    footage.save_tum(log, C2W[keyframes], np.arange(6))
    assert "has 12 frames" in refusal(capsys, source, log, *TUM, out=tmp_path)


def test_the_images_of_another_split_are_noticed(tmp_path, capsys):
    words = [footage.save_transforms(tmp_path / "transforms.json", C2W), "--format", "transforms", "--units", "m"]
    for folder in ("images", "images_2", "test"):
        imported(save_images(tmp_path / folder, FRAMES), *words, name=folder, out=tmp_path)
    (line,) = warnings(capsys)
    assert "names the images in 'images', and those in 'test'" in line


def test_a_body_s_poses_become_the_camera_s(tmp_path, capsys):
    mount = stroll(1, seed=5)[0]
    table = np.column_stack([1e18 + 5e7 * np.arange(12), footage.quaternion_rows(C2W @ np.linalg.inv(mount))])
    titles = "timestamp, p_RS_R_x [m], p_RS_R_y [m], p_RS_R_z [m], q_RS_w [], q_RS_x [], q_RS_y [], q_RS_z []"
    table = np.hstack([table[:, [0, 1, 2, 3, 7, 4, 5, 6]], np.ones((12, 2))])
    np.savetxt(
        tmp_path / "data.csv", table, delimiter=",", header=f"{titles}, v_RS_R_x [m s^-1], b_w_RS_S_x [rad s^-1]"
    )
    words = [save_images(tmp_path / "data", FRAMES), tmp_path / "data.csv", *TUM]
    assert "the body's and not the camera's" in refusal(capsys, *words, out=tmp_path)
    np.savetxt(tmp_path / "T_BS.txt", mount)
    check(imported(*words, "--camera-to-body", tmp_path / "T_BS.txt", name="b", out=tmp_path))
    assert not warnings(capsys)


def test_a_folder_of_frames_poses_and_depth_with_some_missing(tmp_path, capsys):
    scene = save_images(tmp_path / "seq", FRAMES, [f"frame-{number:06}.color.png" for number in range(12)])
    millimetres = (DEPTH * 1000).round().astype(np.uint16)
    millimetres[:, 0, 0] = 65535
    save_images(scene, millimetres, [f"frame-{number:06}.depth.png" for number in range(12)])
    for number, matrix in enumerate(C2W):
        np.savetxt(scene / f"frame-{number:06}.pose.txt", np.full((4, 4), -np.inf) if number == 4 else matrix)
    np.savetxt(scene / "camera-intrinsics.txt", K)
    (scene / "frame-000007.pose.txt").unlink()
    (scene / "frame-000001.depth.png").unlink()
    depth = ["--depth", scene, "--depth-registered"]
    assert "--depth-units" in refusal(capsys, scene, scene, *MATRICES, *depth, out=tmp_path)

    clip = imported(scene, scene, *MATRICES, *depth, "--depth-units", "mm", out=tmp_path)
    kept = [0, 1, 2, 3, 5, 6, 8, 9, 10, 11]
    check(clip, kept)
    expected = DEPTH[kept].copy()
    expected[:, 0, 0] = expected[1] = 0
    np.testing.assert_allclose(torch.stack(list(clip.footage.depth())), expected, atol=3e-3)
    lost, no_depth = warnings(capsys)
    assert "2 of 12 frames have no pose" in lost and "1 of 10 frames have no depth map" in no_depth


@pytest.mark.parametrize("form", ["npy", "stack", "png"])
def test_depth_in_the_poses_unit_is_scaled_with_them(form, tmp_path):
    stored, maps = C2W.copy(), 7 * DEPTH[:, ::2, ::2]
    stored[:, :3, 3] *= 7
    path, unit = tmp_path / "depth", []
    if form == "stack":
        np.save(path := tmp_path / "depth.npy", maps)
    elif form == "png":
        path, unit = save_images(path, (maps * 1000).round().astype(np.uint16)), ["--depth-units", "poses/1000"]
    else:
        path.mkdir()
        for number, values in enumerate(maps):
            np.save(path / f"{number:06}_left_depth.npy", values)
    step = np.median(np.linalg.norm(np.diff(C2W[:, :3, 3], axis=0), axis=1))
    words = ["--poses", footage.save_colmap(tmp_path / "sparse", stored), "--format", "colmap", "--step", step]
    assert mind("import", save_images(tmp_path / "a", FRAMES), *words, "--depth", path, *unit, "--out", tmp_path) == 0
    for split, count in (("test/mem_test", 12), ("train", 8)):
        clip = load_clip(tmp_path / "1st_data" / split / "a", "1st")
        check(clip, slice(count))
        np.testing.assert_allclose(torch.stack(list(clip.footage.depth())), DEPTH[:count, ::2, ::2], rtol=1e-3)


def test_depth_is_matched_by_time(tmp_path):
    times = 1000 + np.arange(12) / 30
    source = save_images(tmp_path / "rgb", FRAMES, [f"{time:.6f}.png" for time in times])
    late = [f"{time + 1 / 30 - 0.004:.6f}.png" for time in times]
    maps = save_images(tmp_path / "depth", (np.roll(DEPTH, -1, 0) * 5000).round().astype(np.uint16), late)
    log = footage.save_tum(tmp_path / "log.txt", C2W, times)
    first, *rest = imported(source, log, *TUM, "--depth", maps, "--depth-units", "1/5000", out=tmp_path).footage.depth()
    assert not first.any()
    np.testing.assert_allclose(torch.stack(rest), DEPTH[1:], rtol=1e-3)


def test_one_camera_of_a_model_is_chosen_by_its_folder(tmp_path, capsys):
    names = [f"cam{camera}/{number:04}.png" for camera in (0, 1) for number in range(6)]
    model = footage.save_colmap(tmp_path / "sparse", C2W, names)
    for camera, kept in enumerate([slice(6), slice(6, None)]):
        source = save_images(tmp_path / f"images/cam{camera}", FRAMES[kept], [name[5:] for name in names])
        check(imported(source, model, *COLMAP, name=source.name, out=tmp_path), kept)
    assert mind("import", tmp_path / "images", "--poses", model, *COLMAP, "--out", tmp_path) == 2
    assert f"Import one, such as {tmp_path / 'images/cam0'}" in errors(capsys)[0]
    assert "cam0, cam1" in refusal(capsys, source.rename(tmp_path / "left"), model, *COLMAP, out=tmp_path)


def test_poses_of_deleted_images_are_left_out(tmp_path, capsys):
    source = save_images(tmp_path / "images", FRAMES)
    for number in (5, 8):
        (source / f"{number}.png").unlink()
    path = footage.save_transforms(tmp_path / "transforms.json", C2W)
    check(imported(source, path, "--format", "transforms", "--units", "m", out=tmp_path), np.delete(range(12), [5, 8]))
    assert "lacks 2 of the 12 images" in warnings(capsys)[0]


def test_pixels_are_turned_by_exif_only_if_the_poses_were(poses, tmp_path, capsys):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    tagged = save_images(tmp_path / "tagged", FRAMES, exif=exif)
    sideways = save_images(tmp_path / "sideways", np.rot90(FRAMES, 1, (1, 2)), exif=exif)
    model = footage.save_colmap(tmp_path / "sparse", C2W)
    check(imported(tagged, model, *COLMAP, out=tmp_path))
    assert not warnings(capsys)
    check(imported(sideways, model, *COLMAP, name="solved upright", out=tmp_path))
    check(imported(sideways, poses, *MATRICES, name="upright", out=tmp_path))
    assert "--exif ignore" in warnings(capsys)[-1]
    check(imported(tagged, poses, *MATRICES, "--exif", "ignore", name="stored", out=tmp_path))
    untagged = save_images(tmp_path / "untagged", np.rot90(FRAMES, 1, (1, 2)))
    assert "camera is 32×24, and the frames are 24×32" in refusal(capsys, untagged, model, *COLMAP, out=tmp_path)


def test_a_lens_of_another_size_is_scaled_where_that_is_plain(poses, tmp_path, capsys):
    np.savetxt(tmp_path / "K.txt", [[20.8, 0, 13], [0, 21.1, 10], [0, 0, 1]])
    words = [save_images(tmp_path / "a", FRAMES), poses, *MATRICES[:-2], "--intrinsics", tmp_path / "K.txt"]
    lens = imported(*words, out=tmp_path).cameras.intrinsics[0, 0]
    assert lens.tolist() == pytest.approx([0.8, 1.055, 0.5, 0.5])
    assert "fits frames of 26×20, and these are 32×24" in warnings(capsys)[0]
    clip = imported(*words, "--intrinsics-size", "26x20", name="b", out=tmp_path)
    assert clip.cameras.intrinsics[0, 0].tolist() == pytest.approx([0.8, 1.055, 0.5, 0.5]) and not warnings(capsys)
    np.savetxt(tmp_path / "K.txt", K * [[3], [3], [1]])
    assert "--intrinsics-size 94x73" in refusal(capsys, *words, out=tmp_path)


def test_cropped_frames_are_noticed(tmp_path, capsys):
    model = footage.save_colmap(tmp_path / "sparse", C2W)
    imported(save_images(tmp_path / "a", FRAMES[:, :, 4:-4]), model, *COLMAP, out=tmp_path)
    assert "If they were cropped" in warnings(capsys)[0]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_wide_pixels_widen_the_frame(suffix, poses, tmp_path):
    source = film(tmp_path / f"wide{suffix}", sample_aspect_ratio=Fraction(4, 3))
    clip = imported(source, poses, *MATRICES[:-1], 90, out=tmp_path)
    assert clip.cameras.intrinsics[0, 0].tolist() == pytest.approx([0.5, 8 / 9, 0.5, 0.5])
    check(clip)


@pytest.mark.parametrize("as_video", [False, True])
def test_what_is_transparent_shows_a_stated_background(as_video, poses, tmp_path, capsys):
    rgba = np.full((12, *SIZE, 4), [200, 0, 100, 255], np.uint8)
    rgba[:, 0, :2, 3] = [0, 51]
    source = film(tmp_path / "a.mov", rgba, "png", "rgba") if as_video else save_images(tmp_path / "a", rgba)
    on_white = pixels(imported(source, poses, *MATRICES, out=tmp_path))
    assert on_white[5, 0, :3].tolist() == [[255, 255, 255], [244, 204, 224], [200, 0, 100]]
    assert "laid over white" in warnings(capsys)[0]
    on_black = pixels(imported(source, poses, *MATRICES, "--background", "black", name="b", out=tmp_path))
    assert on_black[5, 0, :2].tolist() == [[0, 0, 0], [40, 0, 20]] and not warnings(capsys)


@pytest.mark.parametrize(("tag", "white", "grey"), [(16, 0.58, 0.38), (18, 0.75, 0.38)])
def test_hdr_video_is_tone_mapped(tag, white, grey, poses, tmp_path):
    """The signals are ITU-R BT.2408's for a white wall, and for an 18% grey card, which is at 26 nits."""
    frames = np.zeros((12, *SIZE, 3), np.uint8)
    frames[:, :, :8], frames[:, :, 8:16], frames[:, :, 16:24] = round(255 * white), round(255 * grey), 255
    frames[:, :, 24:] = [140, 100, 90]
    source = film(tmp_path / "phone.mov", frames, "libx264", "yuv444p", color_trc=tag, color_primaries=9)
    clip = imported(source, poses, *MATRICES, out=tmp_path)
    wall, card, lamp, brick = pixels(clip)[3, 5, 4::8].astype(int)
    assert wall.min() > 235 and lamp.min() > wall.max() and np.ptp(wall) <= 1
    assert card == pytest.approx(255 * (26 / 203) ** (1 / 2.4), abs=4)
    assert brick[0] - brick[2] > 60 and clip.footage.info.hdr is None


def test_a_fisheye_is_refused_however_it_is_declared(tmp_path, capsys):
    source = save_images(tmp_path / "images", FRAMES)
    for declared in ({"is_fisheye": True}, {"camera_model": "OPENCV_FISHEYE"}):
        path = footage.save_transforms(tmp_path / "transforms.json", C2W, **declared)
        assert "is a fisheye" in refusal(capsys, source, path, "--format", "transforms", "--units", "m", out=tmp_path)
    for binary in (False, True):
        model = tmp_path / f"model-{binary}"
        footage.save_colmap(model, C2W, binary=binary, model=("OPENCV_FISHEYE", 5), distortion=[0.1, 0, 0, 0])
        assert "is a fisheye" in refusal(capsys, source, model, *COLMAP, out=tmp_path)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_a_video_that_changes_size_is_refused_at_that_frame(suffix, poses, tmp_path, capsys):
    halves = [FRAMES[:6], np.rot90(FRAMES[6:], 1, (1, 2)).copy()]
    stream = b"".join(film(tmp_path / "half.h264", half, "libx264", "yuv420p").read_bytes() for half in halves)
    (tmp_path / "both.h264").write_bytes(stream)
    with av.open(tmp_path / "both.h264") as joined, av.open(tmp_path / f"a{suffix}", "w") as container:
        if not hasattr(container, "add_stream_from_template"):
            pytest.skip("makes its input with PyAV 14 or later")
        copy = container.add_stream_from_template(joined.streams.video[0])
        for number, packet in enumerate(packet for packet in joined.demux() if packet.size):
            packet.stream, packet.time_base, packet.duration = copy, Fraction(1, 24), 1
            packet.pts = packet.dts = number
            container.mux(packet)
    line = refusal(capsys, tmp_path / f"a{suffix}", poses, *MATRICES, out=tmp_path)
    assert f"a{suffix}: frame 6 is 24×32, and those before it are 32×24" in line


def test_a_perfect_prediction_of_imported_footage_scores_100(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (4, 240, 320, 3), np.uint8)
    poses = footage.save_matrices(tmp_path / "poses.txt", C2W[:4])
    imported(save_images(tmp_path / "images", frames), poses, *MATRICES, out=tmp_path)
    (tmp_path / "pred/1st_data/mem_test/a").mkdir(parents=True)
    film(tmp_path / "pred/1st_data/mem_test/a/video.mp4", frames[2:])
    words = ["--data", tmp_path, "--pred", tmp_path / "pred", "--metrics", "psnr", "--out", tmp_path / "out"]
    assert mind("score", *words) == 0
    assert rows(tmp_path / "out")["pred"]["clips"][0]["metrics"]["psnr"] == 100


@pytest.mark.parametrize(
    ("frames", "poses", "source", "given"),
    [
        ("videos/{}.mp4", "poses/{}.txt", "videos", "poses"),
        ("videos/{}.mp4", "videos/{}.txt", "videos", "videos"),
        ("scenes/{}", "scenes/{}/poses.txt", "scenes", "poses.txt"),
        ("scenes/{}/rgb", "logs/{}-gt.txt", "scenes/{clip}/rgb", "logs/{clip}-gt.txt"),
    ],
)
def test_a_folder_of_clips_is_imported_and_the_failures_are_listed(
    frames, poses, source, given, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    clips = {"walk 2": slice(6), "walk.10": slice(6, 12), "no poses": slice(4), "short": slice(3)}
    for name, kept in clips.items():
        if frames.endswith(".mp4"):
            video.write(tmp_path / frames.format(name), torch.from_numpy(FRAMES[kept]), 24, lossless=True)
        else:
            save_images(tmp_path / frames.format(name), FRAMES[kept])
        if name != "no poses":
            footage.save_matrices(tmp_path / poses.format(name), C2W[:5] if name == "short" else C2W[kept])
    words = ["import", source, "--poses", given, *MATRICES, "--split", "train", "--out", "out"]
    assert mind(*words) == 1
    absent, short = errors(capsys)
    assert "clip 'no poses'" in absent and "clip 'short'" in short and "has 3 frames" in short
    assert sorted(path.name for path in tmp_path.glob("out/1st_data/train/*")) == ["walk 2", "walk.10"]
    for name in ("walk 2", "walk.10"):
        check(load_clip(tmp_path / "out/1st_data/train" / name, "1st"), clips[name])

    for name in ("no poses", "short"):
        footage.save_matrices(tmp_path / poses.format(name), C2W[clips[name]])
    assert mind(*words) == 0 and "4 clips: 2 imported, 2 already there, 0 failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("lens", "cause"),
    [([520, 520, 320, 240], "pixels"), ([0, 0, 0, 0], "zero|positive"), ([0.5, float("nan"), 0.5, 0.5], "finite|NaN")],
)
def test_wrong_intrinsics_in_a_clip_s_records_are_named(lens, cause, poses, tmp_path):
    folder = imported(save_images(tmp_path / "a", FRAMES), poses, *MATRICES, out=tmp_path).folder
    records = json.loads((folder / "action.json").read_text())
    (folder / "action.json").write_text(json.dumps(records | {"intrinsics": lens}))
    with pytest.raises(ValueError, match=f"action.json: .*({cause})"):
        load_clip(folder, "1st")
