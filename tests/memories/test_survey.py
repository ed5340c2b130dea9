"""Each part of `survey` does its job in a scene built by hand, and the job is not done without it."""

import attrs
import numpy as np
import pytest
import torch
from scenes import build, cameras_at, film, recall, write_in_pieces

from memops import Frames
from memops.files.state import size_in_bytes
from memops.operators.survey import keyframes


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


def walked(seed):
    """Twenty frames that wander about one room, facing much the same way."""
    rng = np.random.default_rng(seed)
    return film(cameras_at(rng.uniform([-1.5, -4, -20], [1.5, -2, 20], (20, 3))))


def own_loss(memory, embed, frames):
    return memory.losses(memory.write(None, frames, embed), frames, embed)["guess"]


def test_before_training_it_follows_its_hand_set_rule():
    frames, truth = walked(0), walked(1).take([0])
    assert error(frames, truth) == error(frames, truth, learn_depth=False)


def test_its_loss_is_the_error_of_a_guess_made_without_the_newest_frames():
    frames, (memory, embed) = walked(0), build("survey")
    expected = 0.05 * np.log1p(error(frames.take(slice(12)), frames.take([19])) / 0.02)
    assert own_loss(memory, embed, frames).item() == pytest.approx(expected, rel=1e-3)


def test_it_never_learns_from_a_generated_frame_or_from_too_few_views():
    frames, (memory, embed) = walked(0), build("survey")
    generated = attrs.evolve(walked(1).take(slice(4)), observed=torch.zeros(1, 4, dtype=torch.bool))
    assert own_loss(memory, embed, Frames.cat([frames, generated])).item() == own_loss(memory, embed, frames).item()
    assert own_loss(memory, embed, frames.take(slice(15))).item() == 0


def test_its_loss_improves_the_guesses_on_other_walks():
    memory, embed = build("survey")

    def unseen_error():
        pairs = [(walked(seed), walked(seed + 1).take(slice(4))) for seed in (100, 102)]
        guesses = [(embed.latents(recall(memory, embed, frames, truth.cameras)), truth) for frames, truth in pairs]
        return sum((guess - truth.latents).square().mean().item() for guess, truth in guesses)

    before, optimiser = unseen_error(), torch.optim.Adam(memory.parameters(), 0.01)
    for seed in range(40):
        optimiser.zero_grad()
        own_loss(memory, embed, walked(seed)).backward()
        optimiser.step()
    assert unseen_error() < 0.9 * before
