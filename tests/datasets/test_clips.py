"""Clips as people keep them, and the checks that come before training."""

import json
import shutil
import weakref
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from helpers import QUICK, errors, mind, numbered, rows, write_clip
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.datasets import unreal, video
from benchmarks.datasets.clip import Clip, first_frames, latent_count
from benchmarks.datasets.records import load_clip
from benchmarks.evaluation.generation import chunks
from memops import MemopsError

seeded = settings(derandomize=True, deadline=None, database=None)


def edit(folder, change, **saving):
    data = json.loads((folder / "action.json").read_text())
    change(data)
    (folder / "action.json").write_text(json.dumps(data, indent=1), **saving)


@pytest.mark.parametrize("kind", ["webm", "variable rate", "rotated"])
def test_every_frame_in_order_and_upright(kind, tmp_path):
    frames = [frame.numpy() for frame in numbered(13)]
    for frame in frames:
        frame[:8, :8] = 255
    write_clip(tmp_path, numbered(13), 5)
    with av.open(tmp_path / "video.mp4", "w", format="webm" if kind == "webm" else "mp4") as container:
        stream = container.add_stream("libvpx-vp9" if kind == "webm" else "libx264", rate=24)
        stream.codec_context.height, stream.codec_context.width = (48, 32) if kind == "rotated" else (32, 48)
        if kind == "rotated":
            stream.set_display_rotation(-90)  # as a phone held upright writes it
        for i, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.rot90(pixels, kind == "rotated").copy(), format="rgb24")
            frame.pts, frame.time_base = i * i if kind == "variable rate" else i, Fraction(1, 24)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    found = torch.stack(list(load_clip(tmp_path, "1st").pixels())).float()
    assert found.shape == (13, 32, 48, 3) and found[:, :6, :6].mean() > 240
    assert (found[:, 16:, 16:].mean((1, 2, 3)) / 8).round().tolist() == list(range(13))

    shutil.copy(write_clip(tmp_path / "longer", numbered(14), 5) / "action.json", tmp_path)
    with pytest.raises(MemopsError, match=r"13 frames.*14 poses"):
        load_clip(tmp_path, "1st")


def test_yaw_turns_right_and_pitch_looks_up_in_unreal_axes():
    poses = unreal.to_c2w(np.array([[0, 0, 0], [0, 0, 0], [100, 0, 0]]), np.array([[0, 0, 90], [0, 30, 0], [0, 0, 0]]))
    np.testing.assert_allclose(poses[:2, :3, 2], [[1, 0, 0], [0, -0.5, 0.75**0.5]], atol=1e-12)  # y points down
    np.testing.assert_allclose(poses[2, :3, 3], [0, 0, 1])
    np.testing.assert_allclose(np.linalg.det(poses), 1)


@seeded
@given(st.lists(st.floats(-1e5, 1e5), min_size=3, max_size=3), st.lists(st.floats(-360, 360), min_size=3, max_size=3))
def test_unreal_poses_round_trip(position, angles):
    c2w = unreal.to_c2w(np.array([position]), np.array([angles]))
    np.testing.assert_allclose(unreal.to_c2w(*unreal.from_c2w(c2w)), c2w, atol=1e-6)


@seeded
@given(st.integers(1, 90), st.integers(1, 90), st.sampled_from([1, 4]), st.integers(1, 20))
def test_chunks_cover_the_future_and_the_context_holds_none_of_it(mark, count, stride, length):
    owner = [-(-frame // stride) for frame in range(mark + count + stride)]
    spans, context = chunks(mark, count, stride, length), latent_count(mark, stride)
    generated = [latent for start, stop in spans for latent in range(start, stop)]
    assert generated == list(range(owner[mark], owner[mark + count - 1] + 1)) and context == owner[mark]
    assert max(stop - start for start, stop in spans) <= length
    assert first_frames(generated[-1] + 1, stride).tolist() == [owner.index(i) for i in range(generated[-1] + 1)]


def each_record(change):
    return lambda data: [change(record) for record in data["data"]]


@pytest.mark.parametrize(
    ("change", "saving"),
    [
        (len, {"encoding": "utf-8-sig"}),
        (len, {"newline": "\r\n"}),
        (len, {"encoding": "utf-16"}),
        (each_record(lambda record: record.update(note="x")), {}),
        (each_record(lambda record: record.update(time=float(record["time"]), ws=0.0)), {}),
        (lambda data: data.update(mark_time=2.0, caption=None, extra=[1]), {}),
        (each_record(lambda record: [record.pop(key) for key in ("ws", "ad", "ud", "lr")]), {}),
        (lambda data: data.pop("total_time"), {}),
    ],
)
def test_action_json_as_people_save_it(change, saving, tmp_path):
    clean = load_clip(write_clip(tmp_path, numbered(5), 2), "1st").digest
    edit(tmp_path, change, **saving)
    assert load_clip(tmp_path, "1st").digest == clean


def test_all_faults_are_listed_before_training(tmp_path, capsys):
    faults = {
        "frame 3: action ws is 3": lambda data: data["data"][3].update(ws=3),
        "frame 2: actor_pos.x must be a finite": lambda data: data["data"][2]["actor_pos"].update(x=float("nan")),
        "frame 0: has time 5": lambda data: data["data"].reverse(),
        "frame 1: has time 2": lambda data: data["data"].pop(1),
        "mark_time is frame 0": lambda data: data.update(mark_time=0),
        "mark_time is frame 9": lambda data: data.update(mark_time=9),
    }
    train = tmp_path / "1st_data/train"
    write_clip(tmp_path / "1st_data/test/mem_test/good", numbered(6), 2)
    for i, change in enumerate(faults.values()):
        edit(write_clip(train / str(i), numbered(6), 2), change)
    for name, share in (("6", 0), ("7", 0.5)):
        content = (path := write_clip(train / name, numbered(6), 2) / "video.mp4").read_bytes()
        path.write_bytes(content[: int(share * len(content))])
    assert mind("--data", tmp_path, "--set", "train.stepz=1", "--out", tmp_path / "out") == 2
    setting, *lines = errors(capsys)
    assert "train.steps" in setting and not (tmp_path / "out").exists()
    for i, (line, cause) in enumerate(zip(lines, [*faults, "is empty", "cut off"], strict=True)):
        assert str(train / str(i)) in line and cause in line


def test_stray_files_odd_names_and_near_misses(exported, tmp_path, capsys):
    side = shutil.copytree(exported / "3rd_data", tmp_path / "my data/3rd_data")
    clip = next(side.glob("test/mem_test/*")).rename(side / "test/mem_test/客厅 2")
    for folder in (side, side / "train", clip.parent, clip):
        (folder / ".DS_Store").write_bytes(b"\0")
        (folder / "notes.txt").write_text("notes")
        write_clip(folder / "__MACOSX", numbered(2), 1)
    for root in (side.parent, side):
        assert mind("--data", root, "--memory", "recent", *QUICK, "--out", tmp_path / "out") == 0
        assert "客厅 2" in [clip["name"] for clip in rows(tmp_path / "out")["recent"]["clips"]]
    assert mind("--data", clip) == 2 and f"perhaps {side.parent}" in errors(capsys)[0]
    assert mind("--data", side, "--perspective", "1st") == 2 and "--perspective 3rd" in errors(capsys)[0]


def test_check_draws_paths_and_warns_of_a_flipped_yaw(exported, tmp_path, capsys):
    root = shutil.copytree(exported, tmp_path / "data")
    words = ["check", "--data", root, "--teacher", "colour", "--out", tmp_path / "out"]
    assert mind(*words) == 0 and "the poses" not in capsys.readouterr().err
    assert len(list(tmp_path.glob("out/paths/1st/*/*.svg"))) == 7 and not (tmp_path / "out/rows").exists()
    clip = next(root.glob("1st_data/train/*"))
    edit(clip, each_record(lambda record: record["actor_rpy"].update(z=-record["actor_rpy"]["z"])))
    assert mind(*words) == 0 and f"{clip}: the poses turn one way and the video another" in capsys.readouterr().err


def test_too_little_disk_is_found_before_training(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("benchmarks.experiment.preflight._free", lambda path: 1000)
    assert mind(*QUICK, "--out", tmp_path) == 2
    assert "Free some space" in errors(capsys)[0] and not (tmp_path / "rows").exists()


def test_input_past_the_limits_is_refused(tmp_path, monkeypatch):
    def refused(cause):
        with pytest.raises(MemopsError, match=cause):
            load_clip(tmp_path, "1st")

    records = write_clip(tmp_path, numbered(6), 2) / "action.json"
    with records.open("wb") as file:
        file.truncate(2**33)
    refused("over the limit of 64 MB")
    for depth in (40, 10**6):
        records.write_text('{"data": ' + "[" * depth + "0" + "]" * depth + "}")
        refused("limit of 32 levels")
    monkeypatch.setattr(video, "MAX_FRAMES", 5)
    refused("6 frames is over the limit")
    video.write(tmp_path / "video.mp4", numbered(1, (16, 8200)), 24)
    refused("limit of 8192 pixels")


@pytest.mark.usefixtures("with_controls")
def test_the_frames_held_at_once_do_not_grow_with_the_clip(tmp_path, monkeypatch):
    """benchmarks/speed/test_scale.py measures the bytes, on long clips."""
    alive, counts = weakref.WeakValueDictionary(), []

    def counted(read):
        def frames(*arguments, **options):
            for frame in read(*arguments, **options):
                alive[id(frame)] = frame
                counts.append(len(alive))
                yield frame

        return frames

    def most_held(frames):
        root = tmp_path / str(frames)
        write_clip(root / "1st_data/test/mem_test/a", numbered(frames, (48, 64)), frames - 4)
        counts.clear()
        assert mind("--memory", "recent", "--steps", 0, "--metrics", "psnr", "--data", root, "--out", root / "out") == 0
        return max(counts)

    monkeypatch.setattr(video, "read", counted(video.read))
    monkeypatch.setattr(Clip, "pixels", counted(Clip.pixels))
    assert most_held(200) <= most_held(100) < 80
