import functools
import shutil

import pytest
import torch
from helpers import errors, mind, results, rows, sets

from backbones.thumbnail import Thumbnail, ThumbnailConfig
from benchmarks.datasets.base import ClipOptions, WorldConfig
from benchmarks.datasets.worlds.change import Change, ChangeConfig
from benchmarks.datasets.worlds.noise import Noise, NoiseConfig
from benchmarks.datasets.worlds.walls import Walls
from benchmarks.evaluation.recall import Exam
from memops import MemopsError, MemoryOperator, create_operator, list_operators
from memops.geometry import cell_centres, project, unproject

CHUNK, FINE = 8, (96, 128)
SMALL = sets(world__context=90, world__future=8, world__test_clips=1, model__chunk=8, model__memory_frames=4)
PLUGIN = """
import memops

class Nameless(memops.MemoryOperator):
    def read(self, state, target, embed, generator):
        return memops.Tokens.from_grid(embed.patches(state.latents[:, -1:]))

class Broken(memops.MemoryOperator):
    def read(self, state, target, embed, generator):
        raise RuntimeError("a slip")

class First(memops.MemoryOperator):
    def read(self, state, target, embed, generator):
        return self.select(state, [0], embed)

@memops.hookimpl
def memops_operators():
    return {"nameless": Nameless, "broken": Broken, "first": First}
"""


def exam(dataset, context, future=2 * CHUNK):
    options = ClipOptions(size=(24, 32), world=WorldConfig(test_clips=1, context=context, future=future))
    codec = Thumbnail(ThumbnailConfig(), size=options.size)
    return Exam(dataset.clips("validation", options)[0], codec, chunk=CHUNK, memory_frames=4)


def keeping(frames):
    class Fixed(MemoryOperator):
        def read(self, state, target, embed, generator):
            return self.select(state, [0], embed)

        def sources(self, state, target, tokens):
            return torch.tensor([[*frames, -1]])

    return functools.partial(Fixed, None)


def brute_force(clip, choices):
    """A frame shows a point if a fine picture from it has the point's depth and its colour there."""
    cameras = clip.true_cameras or clip.cameras
    pictures = [clip.footage.scene.render(cameras.take([frame]), FINE) for frame in range(len(clip))]
    found, needed = torch.zeros(len(choices)), 0
    for start in range(clip.mark, len(clip), CHUNK):
        targets = cameras.take(slice(start, start + CHUNK))
        colours, depth = clip.footage.scene.render(targets, (12, 16))
        rays = unproject(targets, cell_centres(12, 16))[0]
        points = (targets.positions[0, :, None] + depth.flatten(1)[..., None] * rays).flatten(0, 1)
        shows = []
        for frame, (its_colours, its_depth) in enumerate(pictures[:start]):
            camera = cameras.take([frame])
            image, in_view = (part[0, 0] for part in project(camera, points[None, None]))
            u, v = (image.clamp(0, 0.9999) * torch.tensor(FINE[::-1])).long().unbind(-1)
            z = (points - camera.positions[0]) @ camera.rotations[0, 0, :, 2]
            alike = (its_colours[0, v, u].float() - colours.view(-1, 3)).abs().amax(-1) < 25
            shows.append(in_view & ((its_depth[0, v, u] - z).abs() < 0.025 * z) & alike)
        shows = torch.stack(shows)
        wanted = shows.any(0) & ~shows[-CHUNK:].any(0)
        needed += wanted.sum()
        found += torch.stack([(shows[list(kept)].any(0) & wanted).sum() for kept in choices])
    return (found / needed).tolist()


@pytest.mark.parametrize(
    ("dataset", "context"), [(Walls(), 70), (Change(ChangeConfig(changes=10)), 72), (Noise(NoiseConfig(noise=5)), 40)]
)
def test_recall_agrees_with_brute_force(dataset, context):
    asked = exam(dataset, context)
    choices = [range(0, context, 11), range(context // 2 - 1), range(context // 2 + 1, context), range(3, 9)]
    expected = brute_force(asked.clip, choices)
    assert [asked.recall(keeping(kept)).share for kept in choices] == pytest.approx(expected, abs=0.05)
    assert max(expected) - min(expected) > 0.3


def test_keeping_everything_is_full_recall_and_the_last_chunk_is_none():
    asked = exam(Walls(), 70, CHUNK)
    everything = asked.recall(keeping([*range(70), 3, 3]))
    assert (everything.share, everything.frames) == (1, 70)
    assert asked.recall(functools.partial(create_operator, "recent")).share == 0
    with pytest.raises(MemopsError, match="name frame 70, and the history has only 70"):
        asked.recall(keeping([70]))


def test_a_memory_gets_the_given_poses_and_depth_only_if_it_needs_it():
    asked, shown = exam(Noise(), 20, CHUNK), []

    class Watching(MemoryOperator):
        def read(self, state, target, embed, generator):
            shown.append(state)
            return self.select(state, [0], embed)

    for needs_depth in (False, True):
        Watching.needs_depth = needs_depth
        asked.recall(functools.partial(Watching, None))
    assert shown[0].depth is None and shown[1].depth.shape == (1, 20, 16, 24)
    assert shown[0].cameras.c2w.equal(asked.clip.cameras.c2w[:, :20])


def test_the_command_measures_every_memory_that_names_its_sources(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN.replace('"broken": Broken, ', ""))
    built_in = list_operators()
    assert mind("recall", "--plugin", tmp_path / "mine.py", *SMALL, "--out", tmp_path / "out") == 0
    found = rows(tmp_path / "out")
    assert set(found) == {*built_in, "first", "gim [pruning=uniform]", "gim [pruning=fps]"}
    assert all(0 <= row["metrics"]["recall"] <= 1 for row in found.values())
    assert found["gim"]["metrics"] == {"recall": 1, "frames_kept": 90}
    assert found["vmem"]["uses_depth"] and not found["uniform"]["uses_depth"]
    assert results(tmp_path / "out")["config"]["dataset"] == {"name": "walls", "config": {"rooms": 16}}
    for name in ("tables.md", "report.html"):
        text = (tmp_path / "out" / name).read_text(encoding="utf-8")
        assert "not how well it is used" in text and "nameless is left out" in text


def test_a_faulty_memory_costs_no_other_its_row_and_a_folder_keeps_its_rows(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(PLUGIN)
    words = ["recall", "--plugin", tmp_path / "mine.py", *SMALL, "--out", tmp_path / "out"]
    assert mind(*words, "--memory", "broken,nameless,first,uniform") == 1
    broken, nameless = errors(capsys)
    assert "a slip" in broken and "names no frames" in nameless
    assert mind(*words, "--memory", "recent") == 0
    assert set(rows(tmp_path / "out")) == {"first", "uniform", "recent"}

    (tmp_path / "mine.py").write_text(PLUGIN.replace("[0]", "[-1]"))
    assert mind(*words, "--memory", "recent") == 0
    assert set(rows(tmp_path / "out")) == {"uniform", "recent"}
    assert [row["name"] for row in results(tmp_path / "out")["stale"]] == ["first"]
    assert mind(*words, "--data", "room") == 2 and "other settings" in errors(capsys)[0]


def test_the_suite_gives_a_row_for_each_task_after_the_same_history(tmp_path):
    tasks = ["--set", "data.gap=50", "--set", 'data.tasks=["room","walls","gap","change","scale"]']
    assert mind("recall", "--data", "suite", "--memory", "uniform", *SMALL, *tasks, "--out", tmp_path) == 0
    assert [row["task"] for row in results(tmp_path)["rows"]] == ["room", "walls", "gap", "change", "scale"]
    assert "after 90 latents" in results(tmp_path)["notes"][0]


def test_what_recall_cannot_use_is_refused(tmp_path, exported, capsys):
    assert mind("recall", "--set", "train.steps=5", "--out", tmp_path / "out") == 2
    assert "no use for 'train.steps'" in errors(capsys)[0]
    shutil.copytree(exported, tmp_path / "flat", ignore=shutil.ignore_patterns("depth.npy"))
    assert mind("recall", "--data", tmp_path / "flat", "--out", tmp_path / "out") == 2
    assert "needs true depth" in errors(capsys)[0] and not (tmp_path / "out").exists()
