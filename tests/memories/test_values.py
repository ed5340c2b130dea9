"""Frames keep their place in the history, and tokens their cameras, however a memory cuts and joins them."""

import pytest
import torch
from helpers import random_frames, small_model, walk
from scenes import SHAPE, Pixels, build, recall, write_in_pieces

from memops import Cameras, Frames, MemopsError, MemoryOperator, Rollout, Tokens, list_operators, prune
from memops.files.state import flatten, size_in_bytes, unflatten


class Bank(MemoryOperator):
    """Keeps what `config` makes of the bank and the new frames, and hands over its newest four."""

    def write(self, state, frames, embed):
        return {"bank": self.config(frames if state is None else Frames.cat([state["bank"], frames]))}

    def read(self, state, target, embed, generator):
        return self.select(state["bank"], slice(-4, None), embed)


def bank(keep):
    return Bank(keep, width=48, latent_shape=SHAPE, budget=96)


def assert_names_its_frames(tokens, history):
    named = tokens.source[0, ::24]
    assert torch.equal(Pixels().latents(tokens), history.latents[:, named])


BANKS = {
    "pruned": lambda frames: frames.take(prune(frames.cameras, 8)),
    "without the newest": lambda frames: frames.take((frames.latents[0, :, 0, 0, 0] > 0).nonzero()[:, 0]),
    "rejoined": lambda frames: Frames.cat([frames.take([0]), frames.take(slice(-4, None))]),
}


@pytest.mark.parametrize("chunk", [3, 40])
@pytest.mark.parametrize("keep", BANKS)
def test_a_bank_names_its_frames_in_the_whole_history(keep, chunk):
    memory, embed, history, state = bank(BANKS[keep]), Pixels(), random_frames(40), None
    for start in range(0, 40, chunk):
        part = history.take(slice(start, start + chunk))
        state = memory.write(unflatten(*flatten(state)), Frames(part.latents, part.cameras), embed)
    assert_names_its_frames(memory.read(state, walk(2), embed, None), history)


def test_a_history_that_is_cut_from_a_longer_video_counts_from_its_own_start():
    memory, embed = build("recent")
    assert recall(memory, embed, random_frames(30).take(slice(20, None)), walk(2)).source.max() == 9


def test_an_inner_memory_that_gets_some_of_the_frames_names_them_as_the_outer_one_does():
    inner = bank(BANKS["pruned"])

    class Outer(MemoryOperator):
        def write(self, state, frames, embed):
            return inner.write(state, frames.take([1]), embed)

        def read(self, state, target, embed, generator):
            return inner.read(state, target, embed, generator)

    outer, history = Outer(None, width=48, latent_shape=SHAPE, budget=96), random_frames(40)
    assert_names_its_frames(outer.read(write_in_pieces(outer, Pixels(), history, 4), walk(2), Pixels(), None), history)


def test_frames_without_indices_follow_those_before_them():
    joined = Frames.cat([random_frames(10).take([0, 4, 9]), random_frames(2)])
    assert joined.take(slice(1, None)).indices().tolist() == [[4, 9, 10, 11]]


def test_selected_frames_keep_their_cameras_and_sources_beside_a_summary():
    selected = recall(*build("recent", slots=2), random_frames(9), walk(2))
    summary = Tokens(torch.zeros(1, 5, 48), torch.zeros(1, 5, 3))
    joined = Tokens.cat([Tokens.cat([summary, selected]), summary])
    assert joined.has_camera.tolist() == [[False] * 5 + [True] * 48 + [False] * 5]
    assert torch.equal(joined.cameras.c2w[joined.has_camera], selected.cameras.c2w[0])
    assert joined.source.tolist() == [[-1] * 5 + [7] * 24 + [8] * 24 + [-1] * 5]
    assert Tokens.cat([summary, summary]).cameras is None and Tokens.cat([selected, selected]).has_camera is None


def with_nan(cameras, index):
    c2w = cameras.c2w.clone()
    c2w[0, index, 0, 3] = torch.nan
    return Cameras(c2w, cameras.intrinsics, cameras.times)


@pytest.mark.parametrize("name", list_operators())
def test_a_pose_that_is_not_finite_is_refused_by_name(name):
    memory, embed = build(name)
    frames = Frames(random_frames(6).latents, walk(6), depth=torch.ones(1, 6, *SHAPE[1:]))
    with pytest.raises(MemopsError, match="camera 4 is not finite"):
        recall(memory, embed, Frames(frames.latents, with_nan(frames.cameras, 4), depth=frames.depth), walk(2))
    with pytest.raises(MemopsError, match="camera 1 is not finite"):
        recall(memory, embed, frames, with_nan(walk(2), 1))


def test_pruning_refuses_a_pose_that_is_not_finite():
    with pytest.raises(MemopsError, match="camera 4 is not finite"):
        prune(with_nan(walk(20), 4), 8)


def test_gims_bank_bounds_its_state_and_still_spans_the_history():
    memory, embed = build("gim", bank=24, keep=8)
    history = random_frames(200)
    short, state = (write_in_pieces(memory, embed, history.take(slice(count)), 4) for count in (40, 200))
    assert size_in_bytes(state) == size_in_bytes(short)
    assert state.indices().diff().max() < 3 * 200 / 24
    sources = memory.sources(state, walk(2), memory.read(state, walk(2), embed, None))
    assert sources[0, [0, -1]].tolist() == [0, 199] and torch.isin(sources, state.indices()).all()


def test_a_state_of_frames_that_weights_have_changed_is_refused_by_other_weights(tmp_path):
    model = small_model("recent")
    model.memory = bank(None)
    model.memory.gain = torch.nn.Parameter(torch.tensor(2.0))
    model.memory.write = lambda state, frames, embed: Frames(model.memory.gain * frames.latents, frames.cameras)
    rollout = Rollout(model)
    rollout.observe(random_frames(4))
    rollout.save(tmp_path / "rollout")
    model.memory.gain.data.fill_(3)
    with pytest.raises(MemopsError, match="other memory weights"):
        Rollout.restore(model, tmp_path / "rollout")
