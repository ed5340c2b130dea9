"""A plugin changes neither what is scored nor another row, and one table holds one protocol."""

import shutil

import pytest
import torch
from helpers import BRIEF, QUICK, TINY, errors, mind, numbered, results, rows, sets, write_clip
from test_staleness import BACKBONE, MEMORY, plugin  # noqa: F401

import memops
from backbones.thumbnail import Thumbnail
from benchmarks.datasets import video
from memops import harness
from memops.registry import registry


def run(out, memory, settings=None, **options):
    options = {"steps": 2, "metrics": "psnr", **options}
    return harness.run(memory, settings=TINY | (settings or {}), out=out, **options)


def scores(found):
    return {row.name: row.metrics for row in found.rows}


class Newest(memops.MemoryOperator):
    def read(self, state, target, embed, generator):
        return self.select(state, [-1], embed)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return scores(run(tmp_path_factory.mktemp("plain"), [Newest, "recent"]))


def test_a_memory_that_edits_what_it_is_given_scores_as_one_that_does_not(plain, tmp_path):
    class Editing(Newest):
        def write(self, state, frames, embed):
            state = frames.clone()
            frames.latents.clamp_(-1, 1)
            return state

        def read(self, state, target, embed, generator):
            target.c2w.zero_()
            return super().read(state, target, embed, generator)

    assert run(tmp_path, Editing).row("editing").metrics == plain["newest"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: open("no such file"), "FileNotFoundError"),  # noqa: PTH123, SIM115
        (lambda: torch.set_default_dtype(torch.float64), "changed torch's default dtype"),
        (lambda: torch.set_grad_enabled(False), "changed torch's gradient mode"),
        (lambda: exit(3), "sys.exit(3)"),
    ],
)
def test_a_faulty_memory_is_named_and_the_other_rows_are_as_without_it(plain, fault, cause, tmp_path):
    class Faulty(Newest):
        def __init__(self, *arguments, **sizes):
            super().__init__(*arguments, **sizes)
            fault()

    found = run(tmp_path, [Faulty, "recent"])
    assert [failure.name for failure in found.failures] == ["faulty"] and cause in found.failures[0].error
    assert scores(found) == {name: metrics for name, metrics in plain.items() if name != "newest"}
    assert "faulty has no score" in str(found)


def test_a_plugin_that_sets_the_default_dtype_as_it_is_imported_is_refused(plugin, tmp_path, capsys, plain):  # noqa: F811
    words = plugin(MEMORY, 1, "import torch; torch.set_default_dtype(torch.float64)")
    assert mind(*words, "--memory", "scaled,recent", *QUICK, "--metrics", "psnr", "--out", tmp_path / "out") == 1
    assert "mine.py: failed to load: it changed torch's default dtype" in errors(capsys)[0]
    assert rows(tmp_path / "out")["recent"]["metrics"] == plain["recent"]


def test_a_faulty_teacher_fails_only_the_rows_that_it_teaches(plain, tmp_path):
    class Unreadable(memops.Teacher):
        grid, width = (1, 1), 3

        def forward(self, pixels, cameras, depth=None):
            raise OSError("no weights")

    found = run(tmp_path, "gim,recent", teacher=Unreadable)
    assert [failure.name for failure in found.failures] == ["gim"] and "unreadable" in found.failures[0].error
    assert found.row("recent").metrics == plain["recent"]


def test_metrics_and_codecs_that_edit_frames_change_no_other_score(plain, tmp_path):
    class Blanking(harness.Metric):
        def measure(self, frames):
            return frames.truth.zero_().mean((1, 2, 3)) + frames.predicted.zero_().mean((1, 2, 3))

    class Failing(harness.Metric):
        def measure(self, frames):
            return 1 / 0

    class Consuming(Thumbnail):
        def encode(self, frames):
            for frame in frames:
                yield from super().encode([frame.clone()])
                frame.zero_()

    found = run(tmp_path, "recent", {"codec.name": Consuming}, metrics=[Blanking, Failing, "psnr"])
    assert {row.name: row.metrics["psnr"] for row in found.rows} == pytest.approx(
        {name: metrics["psnr"] for name, metrics in plain.items() if name != "newest"}, abs=1e-3
    )
    assert "ZeroDivisionError" in found.rows[0].missing["failing"]


def test_only_true_seeds_of_one_method_are_averaged(plugin, tmp_path, capsys):  # noqa: F811
    def merged(*runs):
        assert mind("report", *(tmp_path / name for name in runs), "--out", tmp_path / "-".join(runs)) == 0
        return [row["name"] for row in results(tmp_path / "-".join(runs))["rows"] if row["kind"] == "memory"]

    for name, scale, seed in (("a", 1, 0), ("b", 1, 1), ("c", 2, 2), ("d", 2, 3)):
        assert mind(*plugin(MEMORY, scale), "--memory", "scaled", *QUICK, "--seed", seed, "--out", tmp_path / name) == 0
    assert merged("a", "b", "c", "d") == ["scaled", "scaled", "scaled (c)", "scaled (c)"]

    for name, seed in (("a", 0), ("b", 1)):
        checkpoint = ["--checkpoint", tmp_path / name / f"rows/scaled/seed-{seed}/checkpoint", "--seed", seed]
        assert mind(*plugin(MEMORY, 1), *BRIEF, *checkpoint, "--steps", 0, "--out", tmp_path / f"{name}2") == 0
    assert merged("a2", "b2") == ["scaled", "scaled (b2)"]
    assert (
        rows(tmp_path / "a2")["scaled"]["provenance"]["checkpoint"]["weights"]
        == rows(tmp_path / "a")["scaled"]["weights"]
    )

    for name, seed, grid in (("e", 0, "4,6"), ("f", 1, "2,3")):
        assert mind(*QUICK, "--seed", seed, *sets(teacher__grid=grid), "--out", tmp_path / name) == 0
    assert merged("e", "f") == ["gim", "gim (f)"]
    assert rows(tmp_path / "f")["gim"]["provenance"]["teacher"]["config"] == {"grid": [2, 3]}


def test_runs_on_two_versions_of_a_backbone_merge_only_if_that_is_accepted(plugin, tmp_path, capsys):  # noqa: F811
    for memory, scale in (("recent", 1), ("uniform", 2)):
        words = ["--backbone", "mine", "--memory", memory, *BRIEF, "--out", tmp_path / memory]
        assert mind(*plugin(BACKBONE, scale), *words) == 0
    words = ["report", tmp_path / "recent", tmp_path / "uniform", "--out", tmp_path / "both"]
    assert mind(*words) == 2 and "other code than the runs before it (its backbone)" in errors(capsys)[0]
    assert mind(*words, "--accept-changes") == 0 and {"recent", "uniform"} <= set(rows(tmp_path / "both"))


def test_scoring_a_second_model_keeps_the_first_unless_the_truth_changed(tmp_path):
    write_clip(tmp_path / "truth/1st_data/test/mem_test/a", numbered(6), 2)

    def score(name, first):
        video.write(tmp_path / name / "1st_data/mem_test/a/video.mp4", list(numbered(9))[first : first + 4], 24)
        paths = ["--data", tmp_path / "truth", "--pred", tmp_path / name, "--out", tmp_path / "out"]
        assert mind("score", *paths, "--name", name, "--preset", "cpu", "--metrics", "psnr") == 0
        return {name: row["metrics"]["psnr"] for name, row in rows(tmp_path / "out").items()}

    first = score("a", 0)
    assert score("b", 2) == first | {"b": 100}
    write_clip(tmp_path / "truth/1st_data/test/mem_test/a", list(numbered(7))[1:], 2)
    assert score("b", 3) == {"b": 100} and results(tmp_path / "out")["stale"][0]["name"] == "a"
    assert harness.load_results(tmp_path / "out/results-old-1.json").row("a").metrics["psnr"] == first["a"]


@pytest.mark.usefixtures("with_controls")
def test_an_exported_world_trains_with_the_settings_of_the_built_in_one(exported, tmp_path):
    built_in, folder = (run(tmp_path / str(n), "gim", data=data) for n, data in enumerate((None, exported)))
    for key in ("data", "train", "model"):
        assert folder.protocol[key] == built_in.protocol[key]
    assert folder.rows[0].teacher == "oracle" and folder.row("mean").metrics == built_in.row("mean").metrics

    footage = shutil.copytree(exported, tmp_path / "footage")
    for clip in footage.glob("1st_data/test/mem_test/*"):
        clip.rename(clip.with_name(clip.name[-4:]))
    assert run(tmp_path / "2", "recent", data=footage).protocol["train"] != built_in.protocol["train"]


def test_a_codec_is_fitted_once_and_its_weights_are_in_the_checkpoint(tmp_path):
    fits = []

    class Centred(Thumbnail):
        needs_fitting = True

        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.level = torch.zeros(1)

        def fit(self, videos):
            fits.append(len(videos))
            self.level += torch.stack(list(videos[0]())).float().mean()

    for out in ("a", "b"):
        run(tmp_path / out, "recent", {"codec.name": Centred}, cache=tmp_path / "cache")
    assert fits == [3] and registry().find("codec", "centred") is Centred
    assert memops.WorldModel.from_pretrained(tmp_path / "b/rows/recent/seed-0/checkpoint").codec.level > 50


@pytest.mark.usefixtures("with_controls")
def test_the_depth_after_the_mark_changes_no_rollout_and_true_depth_is_marked(tmp_path):
    clips = {split: harness.load_clips(split=split, settings=TINY) for split in ("train", "mem_test")}

    def videos(name, spoilt):
        def copy(clip, split):
            depth = torch.stack(list(clip.footage.depth()))
            depth[spoilt(clip) if split == "mem_test" else slice(0)] *= 0.3
            pixels = torch.stack(list(clip.pixels()))
            return harness.Clip.from_frames(clip.name, pixels, clip.cameras, clip.mark, depth=depth)

        class Copies(harness.Dataset):
            has_depth = True

            def clips(self, split, options):
                return [copy(clip, split) for clip in clips[split]]

        found = run(tmp_path / name, "vmem,mosaic,recent", data=Copies())
        assert [row.uses_depth for row in found.rows[:3]] == [True, True, False]
        return {
            path.relative_to(tmp_path / name): path.read_bytes() for path in (tmp_path / name).glob("rows/**/*.mp4")
        }

    usual = videos("usual", lambda clip: slice(0))
    assert videos("future", lambda clip: slice(clip.mark, None)) == usual
    assert videos("context", lambda clip: slice(clip.mark)) != usual
    for name in ("tables.md", "tables.csv", "report.html"):
        assert "mosaic †" in (tmp_path / "usual" / name).read_text(encoding="utf-8")


def test_estimated_depth_is_in_metres_reads_no_future_and_is_not_marked(tmp_path):
    from benchmarks.datasets import visibility
    from benchmarks.training.depth import estimated_depth

    (clip, _) = harness.load_clips(settings=TINY)
    true = visibility.depth_maps(clip, clip.mark, (16, 24))

    class Halved(memops.Estimator):
        """The truth, in units of 2 m and in another frame."""

        def __call__(self, frames, intrinsics):
            assert len(frames) == clip.mark
            c2w = clip.cameras.take(slice(clip.mark)).relative_to(clip.cameras.take([3])).c2w
            c2w[..., :3, 3] /= 2
            return memops.Estimate(memops.Cameras.from_c2w(c2w), true / 2)

    torch.testing.assert_close(estimated_depth(Halved(None), clip, torch.arange(clip.mark), (16, 24)), true)
    found = run(tmp_path, "mosaic", {"data.true_depth": False})
    assert found.rows[0].uses_depth is False and found.rows[0].provenance["depth"].name == "direct"
