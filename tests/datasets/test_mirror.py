"""MIND's mirror test, in the layout that its data is reported to have, and ours."""

import json
import shutil

import attrs
import pytest
import torch
from helpers import DATA, QUICK, errors, mind, numbered, rows, sets, turning
from PIL import Image

from benchmarks.datasets import video
from benchmarks.datasets.records import write_records
from benchmarks.planning import splits
from benchmarks.planning.plan import resolved
from benchmarks.planning.request import Request
from benchmarks.report import tables
from memops import harness

LEFT, RIGHT = [0, 0, 0, 1], [0, 0, 0, 2]


def edit(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


@pytest.fixture
def data(exported, tmp_path):
    root = tmp_path / "data"
    shutil.copytree(exported / "1st_data", root / "1st_data", ignore=shutil.ignore_patterns("action_space_test"))
    folder = root / "1st_data/test/mirror_test"
    for name, yaws in (("-wr", [0, 15, 30, 30, 15, 0]), ("-wl", [0, -15, -30, -15, 0])):
        keys = torch.tensor([RIGHT] * 3 + [LEFT] * (len(yaws) - 3))
        write_records(folder / f"{name}.json", turning(yaws), keys, len(yaws), None)
    edit(folder / "-wr.json", lambda fields: fields.update(mark_time=0))
    for number, clip in enumerate(sorted(root.glob("1st_data/test/mem_test/*")), 25):
        Image.fromarray(next(video.read(clip / "video.mp4")).numpy()).save(folder / f"data-{number}.png")
    return root


def titles(results):
    return {table.title.partition(":")[0]: [line.name for line in table.lines] for table in tables.build(results)}


def test_each_image_takes_each_path_over_an_even_number_of_frames(data):
    clips = {clip.name: clip for clip in harness.load_clips(data, "mirror_test")}
    assert sorted(clips) == [f"data-{number}/path-{path}" for number in (25, 26) for path in ("wl", "wr")]
    for path, yaws in (("wr", [0, 0, 15, 30, 30, 15, 0]), ("wl", [0, 0, -15, -30, -30, -15, 0])):
        clip = clips[f"data-25/path-{path}"]
        torch.testing.assert_close(clip.cameras.c2w, turning(yaws).c2w)
        assert clip.mark == 1 and clip.context().shape == (1, 48, 64, 3)
    assert clips["data-25/path-wl"].actions[:, 3].tolist() == [0, 2, 2, 2, 0, 1, 1]


def test_a_run_takes_minds_test_where_the_data_has_it(data, tmp_path):
    for path in data.glob("1st_data/train/*/action.json"):  # MIND's training clips need no mark
        edit(path, lambda fields: fields.pop("mark_time"))
    out = tmp_path / "out"
    assert mind("--data", data, "--memory", "vmem", "--swapped", *QUICK, "--horizon", 2, "--out", out) == 0
    results = harness.load_results(out)
    row = results.rows[0]
    assert row.mirror == "mind" and [clip.frames for clip in row.tests["mirror_test"].clips] == [6] * 4
    assert len(titles(results)["MIND's mirror test"]) == 2 and "mirror_test" not in results.row("codec").tests

    own, swapped = (out / row.folder / part / "1st_data/mirror_test" for part in ("", "swapped"))
    for name in ("path-wl.mp4", "path-wr.mp4"):
        assert (own / "data-26" / name).read_bytes() != (swapped / "data-26" / name).read_bytes()

    words = ["--data", data, "--pred", out / row.folder, "--preset", "cpu", "--metrics", "psnr", "--horizon", 2]
    assert mind("score", *words, "--name", "whole", "--out", tmp_path / "scored") == 0
    (own / "data-26/path-wl.mp4").unlink()
    assert mind("score", *words, "--name", "part", "--out", tmp_path / "scored") == 0
    found = titles(harness.load_results(tmp_path / "scored"))
    assert found["MIND's mirror test"] == ["whole"] and found["Mirror test on unknown paths"] == ["part"]
    scored = rows(tmp_path / "scored")["whole"]["tests"]["mirror_test"]["metrics"]["psnr"]
    assert scored == pytest.approx(row.tests["mirror_test"].metrics["psnr"])


def test_ours_is_used_without_the_folder_or_when_asked_for(data):
    def kind(**settings):
        found = resolved(Request(data=data, settings=settings))
        return splits.load(found.dataset, found.spec, training=False).mirror

    asked = {"data.tests": "mem_test,mirror_test"}
    assert (kind(), kind(**asked), kind(**{"data.tests": "mem_test"})) == ("mind", "mind", None)
    assert kind(**asked, **{"data.own_mirror": True}) == "ours"
    shutil.rmtree(data / "1st_data/test/mirror_test")
    assert (kind(), kind(**asked)) == (None, "ours")


def test_the_first_versions_test_is_labelled_ours_and_never_joins_minds():
    results = harness.load_results(DATA / "run-0.1.0")
    old = results.row("recent")
    old.tests = {"mirror_test": attrs.evolve(old)}
    results.rows.append(attrs.evolve(old, name="new", mirror="mind"))
    found = titles(results)
    assert found["Our mirror test (not MIND's)"] == ["recent"] and found["MIND's mirror test"] == ["new"]


def test_a_bad_path_is_named_with_a_way_round_it(data, tmp_path, capsys):
    folder = data / "1st_data/test/mirror_test"
    write_records(folder / "-a.json", turning([0, 20, 40, 60]), torch.zeros(4, 4).long(), 4, None)
    harness.load_clips(data, "mirror_test")
    (warning,) = capsys.readouterr().err.splitlines()
    assert "-a.json: does not come back" in warning
    edit(folder / "-a.json", lambda fields: fields["data"][2].pop("actor_pos"))
    assert mind("check", "--data", data, *sets(train__steps=0), "--out", tmp_path / "out") == 2
    assert any("-a.json: frame 2" in line and "data.tests=" in line for line in errors(capsys))


def test_a_mirror_prediction_is_scored_whatever_it_is_called(data, tmp_path):
    there, folder = list(numbered(3)), tmp_path / "pred/1st_data/mirror_test"
    for name in ("a/video.mp4", "b/Left.MP4", "c.mp4"):
        video.write(folder / name, there + there[::-1], 8)
    (folder / "d").mkdir()
    for number, frame in enumerate(there + there[::-1]):
        Image.fromarray(frame.numpy()).save(folder / f"d/{number}.png")
    words = ["--data", data, "--pred", tmp_path / "pred", "--preset", "cpu", "--metrics", "psnr"]
    assert mind("score", *words, "--out", tmp_path / "out") == 0
    clips = rows(tmp_path / "out")["pred"]["tests"]["mirror_test"]["clips"]
    assert {clip["name"]: clip["metrics"]["psnr"] for clip in clips} == dict.fromkeys(
        ["a/video", "b/Left", "c", "d"], 100
    )
