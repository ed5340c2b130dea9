"""Each part of `survey` does its job in a scene built by hand, and the job is not done without it."""

import attrs
import numpy as np
import torch
from scenes import build, cameras_at, film, recall, write_in_pieces

from memops import Frames
from memops.operators.survey import keyframes
from memops.state import size_in_bytes


def sideways(z, count=6, heading=0):
    return [(x, z, heading) for x in np.linspace(-0.8, 0.8, count)]


def error(frames, truth, **config):
    """The mean squared error of its guess at `truth`, which it sees nothing of but the camera."""
    memory, embed = build("survey", **config)
    tokens = recall(memory, embed, attrs.evolve(frames, depth=None), truth.cameras)
    return float((embed.latents(tokens).detach() - truth.latents).square().mean())


def test_stereo_finds_the_true_depth_of_a_keyframe():
    frames, (memory, _) = film(cameras_at(sideways(-2.5))), build("survey")
    inverse = memory._depth(frames, torch.tensor([[2]]), torch.device("cpu"))[0, 0, 0]
    assert (inverse * frames.depth[0, 2] - 1).abs().median() < 0.1


def test_a_guess_beats_every_frame_that_it_was_made_from():
    frames, truth = film(cameras_at(sideways(-2.5))), film(cameras_at([(0.1, -2.0, 5)]))
    assert error(frames, truth) < 0.1 * float((frames.latents - truth.latents).square().mean((2, 3, 4)).min())


def test_views_that_face_a_wall_are_not_used_for_what_lies_behind_it():
    behind_the_wall, in_the_room = sideways(-1.0), sideways(2.0, count=3)
    frames, truth = film(cameras_at(in_the_room + behind_the_wall)), film(cameras_at([(0, 0.5, 0)]))
    middle = (..., slice(5, 11), slice(8, 16))  # what the views in the room show

    def middle_error(**config):
        memory, embed = build("survey", prefer_newer=False, **config)
        guess = embed.latents(recall(memory, embed, attrs.evolve(frames, depth=None), truth.cameras)).detach()
        return float((guess - truth.latents)[middle].square().mean())

    assert middle_error() < 0.5 * middle_error(visibility=False)


def test_the_newer_sight_of_a_repainted_wall_wins():
    before, away = film(cameras_at(sideways(-2.5))), film(cameras_at(sideways(-2.5, count=20, heading=180)))
    frames = Frames.cat([before, away, film(cameras_at(sideways(-2.8)), paint=1.5)])
    truth = film(cameras_at([(0, -2.4, 0)]), paint=1.5)
    assert error(frames, truth) < 0.1 * error(frames, truth, prefer_newer=False)


def test_a_full_bank_keeps_a_place_through_a_long_absence_and_stops_growing():
    frames = film(cameras_at(sideways(-2.5) + sideways(-2.5, heading=180) * 20))
    truth = film(cameras_at([(0, -2.4, 0)]))
    assert error(frames, truth, bank=12) < 0.1 * error(frames, truth, bank=12, novelty=False)
    memory, embed = build("survey", bank=12)
    short, long = (write_in_pieces(memory, embed, frames.take(slice(count)), 4) for count in (16, 126))
    assert size_in_bytes(short) == size_in_bytes(long)


def test_a_place_keeps_its_newest_observed_sight_rather_than_an_older_or_a_generated_one():
    frames = film(cameras_at([(0, -2, 0), (0, -2, 90), (0, -2, 0), (0, -2, 0), (0, -2, 180)]))
    frames = attrs.evolve(frames, observed=torch.tensor([[True, True, True, False, True]]))
    assert keyframes.most_novel(frames, 3).tolist() == [[1, 2, 4]]
