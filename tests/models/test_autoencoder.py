import pytest
import torch
from helpers import QUICK, mind, rows, sets

from backbones.autoencoder import Autoencoder, AutoencoderConfig
from benchmarks.datasets.base import WorldConfig
from benchmarks.datasets.worlds.clips import make_clips
from memops import MemopsError, WorldModel

SIZE = (24, 32)
WORLD = WorldConfig(train_clips=40, test_clips=1, context=12, future=4)


def new(steps=250):
    return Autoencoder(AutoencoderConfig(grid=(8, 12), width=16, steps=steps), size=SIZE)


def fitted(videos, steps):
    codec = new(steps)
    codec.fit([video.unbind for video in videos])
    return codec


@pytest.fixture(scope="module")
def videos():
    return [torch.stack(list(clip.pixels())) for clip in make_clips(WORLD, "1st", "train", SIZE)]


@pytest.fixture(scope="module")
def codec(videos):
    return fitted(videos, 250)


@pytest.fixture(scope="module")
def frames():
    return torch.stack(list(make_clips(WORLD, "1st", "mem_test", SIZE)[0].pixels()))[:15]


def encoded(codec, frames):
    return torch.stack(list(codec.encode(frames)))


def decoded(codec, latents):
    return torch.stack(list(codec.decode(latents)))


def test_a_new_room_comes_back_in_order_from_half_as_many_latents(codec, frames):
    latents = encoded(codec, frames)
    assert latents.shape == (8, 4, 8, 12) and 0.5 < latents.std() < 1.5 and abs(latents.mean()) < 0.6
    back = decoded(codec, latents).float()
    error = (back - frames).square().mean()
    assert error < 0.25 * frames.float().var((0, 1, 2)).mean()
    pairs_swapped = frames[1:].unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
    assert error < 0.7 * (back[1:] - pairs_swapped).square().mean()


def test_no_latent_or_frame_depends_on_a_later_one(codec, frames):
    latents = encoded(codec, frames)
    for count, whole in ((1, 1), (2, 1), (3, 2), (6, 3)):
        assert torch.allclose(encoded(codec, frames[:count]), latents[:whole], atol=1e-4)
    assert decoded(codec, latents[:3]).equal(decoded(codec, latents)[:5])
    assert list(codec.encode([])) == []


def test_fitting_gives_the_same_weights_whatever_the_caller_has_set(videos):
    first = fitted(videos, 3).stored()
    torch.manual_seed(7)
    state = torch.get_rng_state()
    with torch.no_grad(), torch.autocast("cpu"):
        codec = fitted(videos, 3)
    assert all(weights.equal(first[name]) for name, weights in codec.stored().items())
    assert torch.get_rng_state().equal(state)


def test_it_refuses_to_work_until_it_is_fitted_or_restored(codec, frames):
    other = new()
    for use in (lambda: encoded(other, frames), lambda: decoded(other, torch.zeros(1, 4, 8, 12))):
        with pytest.raises(MemopsError, match="not fitted"):
            use()
    with pytest.raises(MemopsError, match="no frames"):
        other.fit([])
    other.restore(codec.stored(), "here")
    assert encoded(other, frames).equal(encoded(codec, frames))


def test_a_run_fits_it_and_its_checkpoint_holds_it(tmp_path):
    assert mind("--memory", "recent", *QUICK, *sets(codec__name="learned", codec__steps=3), "--out", tmp_path) == 0
    assert rows(tmp_path)["recent"]["stride"] == 2
    model = WorldModel.from_pretrained(tmp_path / "rows/recent/seed-0/checkpoint")
    assert encoded(model.codec, torch.zeros(5, 48, 64, 3, dtype=torch.uint8)).shape == (3, 4, 16, 24)
