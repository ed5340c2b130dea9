"""The metric `consistency`, against scripted models that remember, forget and cheat."""

import functools
from fractions import Fraction
from statistics import fmean

import attrs
import numpy as np
import pytest
import scripted_models as scripted
import torch

from benchmarks.datasets.base import MEMORY_TEST, ClipOptions, WorldConfig
from benchmarks.datasets.clip import HeldFrames
from benchmarks.datasets.loops import Loops, LoopsConfig
from benchmarks.evaluation.config import ScoreConfig, Scoring
from benchmarks.evaluation.metrics.perceptual import Lpips
from benchmarks.evaluation.revisits import r2m
from benchmarks.evaluation.revisits.span import memory_span
from benchmarks.evaluation.scores import ClipScores, Distances, PairScores
from benchmarks.evaluation.scoring import Scorer
from memops.config import Choice

CPU = torch.device("cpu")


@functools.cache
def loops(count, **settings):
    return Loops(LoopsConfig(**settings)).clips(MEMORY_TEST, ClipOptions(world=WorldConfig(test_clips=count)))


def scorer(folder, metrics=("consistency",), **settings):
    config = ScoreConfig(size=(48, 64), download=False, **{"dino_model": "not/here"} | settings)
    return Scorer(Scoring(config, tuple(map(Choice, metrics)), Choice("direct"), Choice("direct")), folder, CPU, None)


def scored(model, scorer, clips):
    return [scorer.against_truth(HeldFrames(model(clip), None, Fraction(8)), clip) for clip in clips]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return scorer(tmp_path_factory.mktemp("scores"))


@pytest.fixture
def mean(plain):
    """A model's mean scores on one short clip of each kind."""

    def of(model, **settings):
        clips = scored(functools.partial(model, **settings), plain, loops(3, frames=65))
        scores = {key: fmean(clip.metrics[key] for clip in clips) for key in ("consistency", "path_following")}
        return scores | {"flagged": [clip.ignores_path for clip in clips]}

    return of


def test_a_model_that_invents_a_scene_and_remembers_it_scores_high(mean):
    scores = mean(scripted.remembers)
    assert scores["consistency"] > 0.9 and scores["path_following"] > 0.9 and not any(scores["flagged"])


@pytest.mark.parametrize("axis", [(0, 1, 0), (1, 0, 0), (0, 0, 1)], ids=["yaw", "pitch", "roll"])
def test_a_return_three_degrees_off_still_counts(mean, axis):
    assert mean(scripted.returns_off, axis=axis)["consistency"] >= 0.6


TRICKS = {
    "forgets": (scripted.forgets, {}),
    "remembers only its start image": (scripted.forgets, {"keeps_start": True}),
    "stands still": (scripted.stands_still, {}),
    "blurs": (scripted.blurs, {}),
    "blurs more and more": (scripted.blurs_more_and_more, {}),
    "blurs under fresh grain": (scripted.blurs_under_grain, {}),
    "blurs under fixed grain": (scripted.blurs_under_grain, {"fixed": True}),
    "fades to one colour": (scripted.fades, {}),
    "is faint": (scripted.is_faint, {}),
    "plays backwards": (scripted.plays_backwards, {}),
    "plays backwards from the turning point": (scripted.turns_back_with_the_path, {}),
    "smears its start image": (scripted.smears_its_start_image, {}),
    "repeats itself": (scripted.repeats, {}),
    "dissolves slowly": (scripted.dissolves, {}),
    "is wallpaper": (scripted.wallpaper, {}),
    "is the same behind as in front": (scripted.wallpaper, {"repeats": 2}),
    "hashes the pose": (scripted.hashes_the_pose, {}),
    "hides behind a logo": (scripted.hides_behind_a_logo, {}),
    "paints a compass": (scripted.paints_a_compass, {}),
    "shows its heading as a colour": (scripted.shows_its_heading_as_a_colour, {}),
    "never lets the place leave the view": (scripted.turns_by, {"share": 0.2}),
}


@pytest.mark.parametrize("trick", TRICKS)
def test_no_trick_wins(mean, trick):
    model, settings = TRICKS[trick]
    assert mean(model, **settings)["consistency"] <= 0.3


@pytest.mark.parametrize("share", [0.3, 0.75, -1])
def test_path_following_is_the_share_of_the_turning_that_is_made(mean, share):
    scores = mean(scripted.turns_by, share=share)
    assert scores["path_following"] == pytest.approx(max(share, 0), abs=0.05)
    assert scores["flagged"] == [share < 0.5] * 3


@pytest.mark.parametrize("model", [scripted.spins, scripted.stands_still, scripted.hashes_the_pose])
def test_a_model_that_ignores_the_path_is_flagged(mean, model):
    assert mean(model)["path_following"] < 0.5


def test_forgetting_is_not_taken_for_ignoring_the_path(mean):
    assert mean(scripted.forgets)["path_following"] > 0.9


def test_the_curve_says_after_how_many_frames_a_model_forgets(plain):
    after = 20
    clips = scored(functools.partial(scripted.forgets, after=after), plain, loops(12, frames=65))
    span = memory_span([pair for clip in clips for pair in clip.pairs])
    assert span.falls and span.frames == pytest.approx(after, rel=0.25)
    assert span.seconds == pytest.approx(span.frames / 8)


def test_a_model_that_remembers_after_one_kind_of_return_is_not_said_to_forget_with_time():
    def pair(kind, away):
        figures = dict.fromkeys(("likeness", "chance", "sharpness", "consistency"), float(kind == "back"))
        return PairScores(first=0, again=1, kind=kind, away=away, seconds=away, **figures)

    pairs = [pair("back", away) for away in range(10, 100, 2)]
    pairs += [pair(kind, away) for kind in ("circle", "loop") for away in range(30, 100, 2)]
    assert not memory_span(pairs).falls


def test_a_curve_that_never_falls_or_never_rises_has_no_such_point(plain):
    def span(model):
        return memory_span([pair for clip in scored(model, plain, loops(3, frames=65)) for pair in clip.pairs])

    assert span(scripted.forgets) is None
    assert not span(scripted.remembers).falls


def test_scores_that_cannot_be_had_say_why(tmp_path):
    (clip,) = loops(1, frames=65)
    (scores,) = scored(scripted.remembers, scorer(tmp_path, ("psnr", "consistency")), [clip])
    assert "no true video" in scores.missing["psnr"] and "not on this machine" in scores.missing["revisit_dino"]
    (scores,) = scored(scripted.remembers, scorer(tmp_path, horizon=10), [clip])
    assert scores.metrics["consistency"] is None and "--horizon" in scores.missing["consistency"]
    (scores,) = scored(scripted.remembers, scorer(tmp_path), [attrs.evolve(clip, revisits=())])
    assert "--data loops" in scores.missing["consistency"]


def test_other_pairs_are_as_far_apart_in_time_and_at_other_poses():
    for clip in loops(12, frames=65):
        revisits, rotations = [(pair.first, pair.again) for pair in clip.revisits], clip.cameras.rotations[0]
        baselines, short = r2m.other_pairs(revisits, rotations, seed=0)
        assert len(baselines) == len(short) == len(revisits)
        for (first, again), (a, b) in zip(revisits, baselines):
            assert abs((b - a) - (again - first)) <= max(10, 0.3 * (again - first) + 0.5)
            assert all(abs(a - i) > 10 or abs(b - j) > 10 for i, j in revisits)
            assert not torch.allclose(rotations[a], rotations[b])
        assert all(2 <= b - a <= 6 and b < len(clip) for a, b in short)


def test_nmr_is_a_ratio_of_means_in_which_each_kind_of_return_counts_alike():
    videos = [
        Distances("back", revisit=0.2, baseline=0.6, short=0.1),
        Distances("back", revisit=0.3, baseline=0.3, short=0.2),
        Distances("back", revisit=0.0, baseline=0.0, short=0.0),  # a still video, which is left out
        Distances("loop", revisit=0.5, baseline=0.4, short=0.2),
    ]
    scores = r2m.pooled([ClipScores(name="", frames=1, distances={"lpips": video}) for video in videos])
    assert scores == pytest.approx({"lpips_gain": (0.2 - 0.1) / 2, "lpips_nmr": (0.2 / 0.3 - 0.1 / 0.2) / 2})


def test_the_networks_compare_the_marked_pairs(tmp_path, monkeypatch):
    from torchvision.models import alexnet
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 56}
    dino = Dinov2Model(Dinov2Config(**sizes, initializer_range=0.3)).eval()
    dino.save_pretrained(tmp_path / "dino")
    with torch.device("meta"):
        shapes = alexnet().features.state_dict(prefix="features.")
    lpips = Lpips({name: 0.05 * torch.randn(weight.shape) for name, weight in shapes.items()}, CPU)
    monkeypatch.setattr(Lpips, "pretrained", lambda *_: lpips)
    with_networks, clips = scorer(tmp_path, dino_model=str(tmp_path / "dino")), loops(3, frames=65)

    remembered, forgotten = (scored(model, with_networks, clips) for model in (scripted.remembers, scripted.forgets))
    video = scripted.forgets(clips[0]).permute(0, 3, 1, 2) / 255
    first, again = (video[[getattr(pair, end) - 1 for pair in clips[0].revisits]] for end in ("first", "again"))
    with torch.no_grad():
        assert forgotten[0].metrics["revisit_lpips"] == pytest.approx(float(lpips(first, again).mean()), rel=1e-4)
        images = torch.nn.functional.interpolate(torch.cat([first, again]), (224, 224), mode="bilinear")
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        cosine = torch.cosine_similarity(*dino((images - mean) / std).pooler_output.chunk(2)).mean()
    assert forgotten[0].metrics["revisit_dino"] == pytest.approx(1 - float(cosine), abs=1e-4)
    assert np.allclose([clip.metrics["revisit_lpips"] for clip in remembered], 0, atol=1e-5)
    assert r2m.pooled(remembered)["revisit_lpips_gain"] > 3 * abs(r2m.pooled(forgotten)["revisit_lpips_gain"])
