import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import random_frames, shared, turning, walk

import memops
from benchmarks.datasets.worlds.clips import WorldConfig, make_clip
from memops import Cameras, Frames, PatchEmbed, create_operator
from memops.files.state import size_in_bytes
from memops.operators.framepack import schedule
from memops.operators.ssm import delta_rule
from memops.testing import check_operator

SHAPE = (3, 16, 24)


def build(name, frames=4, **config):
    torch.manual_seed(0)
    embed, memory = (
        PatchEmbed(32, SHAPE, 4),
        create_operator(name, width=32, latent_shape=SHAPE, budget=24 * frames, **config),
    )
    memory.setup(embed)
    return memory, embed


def recall(memory, embed, frames, target):
    return memory.read(memory.write(None, frames, embed), target, embed, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", memops.list_operators())
def test_every_registered_memory_keeps_the_contract(name):
    assert check_operator(name) is None


@pytest.mark.parametrize(
    "config",
    [
        {"stride": 1},
        {"stride": 3},
        {"compact_ffn": True},
        {"pruning": "fps"},
        {"pruning": "uniform"},
        {"seed_cameras": True},
    ],
)
def test_each_gim_ablation_keeps_the_contract_and_changes_the_memory(config):
    check_operator("gim", keep=8, **config)
    found, default = (recall(*build("gim", keep=8, **c), random_frames(40), walk(2)) for c in (config, {}))
    assert not torch.equal(found.values, default.values) or found.cameras is not default.cameras


def test_gim_has_one_size_from_one_frame_to_ten_times_k():
    memory, embed = build("gim", keep=6)
    assert {recall(memory, embed, random_frames(n), walk(2)).values.shape for n in range(1, 61)} == {(1, 96, 32)}


def test_the_ssm_parallel_form_equals_the_recurrence_and_transformers():
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    torch.manual_seed(0)
    k, v = F.normalize(torch.randn(2, 3, 75, 8), dim=-1), torch.randn(2, 3, 75, 8)
    beta, decay, start = torch.rand(2, 3, 75), -0.1 * torch.rand(2, 3, 75), torch.randn(2, 3, 8, 8)
    m = start
    for t in range(75):
        m, key = decay[..., t, None, None].exp() * m, k[:, :, t, :, None]
        m = m + beta[..., t, None, None] * key @ (v[:, :, t, None] - key.mT @ m)
    found = delta_rule(start, k, v, beta, decay)
    torch.testing.assert_close(found, m)
    by_time = [x.transpose(1, 2) for x in (k, k, v, decay, beta)]
    torch.testing.assert_close(found, torch_recurrent_gated_delta_rule(*by_time, start, True)[1])


@pytest.mark.parametrize(("name", "config"), [("ssm", {}), ("sweep", {"bank": 16})])
def test_a_bounded_state_does_not_grow(name, config):
    memory, embed = build(name, **config)
    assert len({size_in_bytes(memory.write(None, random_frames(n), embed)) for n in (20, 200)}) == 1


def test_the_ssm_state_does_not_depend_on_how_frames_arrive():
    (memory, embed), frames, state = build("ssm"), random_frames(11), None
    for start in range(0, 11, 3):
        state = memory.write(state, frames.take(slice(start, start + 3)), embed)
    torch.testing.assert_close(state["matrix"], memory.write(None, frames, embed)["matrix"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("level", [1, 2])
def test_framepack_starts_as_average_pooling(level):
    (memory, embed), latents, k = build("framepack"), random_frames(8).latents, 2**level
    padded = F.pad(latents.transpose(1, 2), (0, -24 % (4 * k), 0, 0, 0, 0), mode="replicate")
    pooled = F.avg_pool3d(padded, k).transpose(1, 2)
    torch.testing.assert_close(memory.pack(latents, level, 4, 6), embed.patches(pooled))


def test_framepack_spends_twenty_frames_on_160():
    assert [groups * 2**level for level, groups in enumerate(schedule(20 * 64, 8, 8, 2, 999))] == [16, 16, 128]


def test_retrieval_finds_the_revisit_in_the_office():
    folder = shared("data/office")
    k = np.loadtxt(folder / "K.txt")
    lens = [k[0, 0] / 360, k[1, 1] / 240, k[0, 2] / 360, k[1, 2] / 240]
    cameras = Cameras.from_c2w(np.loadtxt(folder / "poses.txt").reshape(-1, 4, 4), lens)
    history = Frames(torch.zeros(1, 300, *SHAPE), cameras.take(slice(300)))
    kept = recall(*build("context-as-memory"), history, cameras.take([355])).source.unique()
    assert 299 in kept and (kept - 250).abs().min() <= 8


def test_retrieval_works_for_cameras_on_one_spot():
    history = Frames(torch.zeros(1, 24, *SHAPE), turning(range(0, 360, 15)))
    assert recall(*build("context-as-memory", 2), history, turning([120])).source.unique().tolist() == [8, 23]


def test_retrieval_covers_each_target_instead_of_one_many_times():
    """Three frames face two of the three targets. After one of them, the frame that faces the third is worth more."""
    history = Frames(torch.zeros(1, 6, *SHAPE), turning([120, 0, 0, 0, 240, 240]))
    kept = recall(*build("context-as-memory", 3), history, turning([0, 0, 120])).source.unique()
    assert kept.tolist() == [0, 3, 5]


@pytest.mark.parametrize(("name", "kept"), [("recent", [6, 7, 8, 9]), ("uniform", [0, 3, 6, 9])])
def test_the_plain_memories_keep_what_they_say(name, kept):
    assert recall(*build(name), random_frames(10), walk(2)).source.unique().tolist() == kept


def test_an_untrained_sweep_guesses_the_rendered_view_better_than_any_one_frame():
    clip = make_clip(WorldConfig(), "1st", "train", 0, (16, 24))
    pixels = torch.stack(list(clip.pixels())).permute(0, 3, 1, 2)[None] / 64 - 2
    (memory, embed), history = build("sweep"), Frames(pixels[:, :40], clip.cameras.take(slice(40)))
    truth = embed.patches(pixels[:, 52:54]).flatten(1, 3)
    guess = recall(memory, embed, history, clip.cameras.take(slice(52, 54))).values[:, -48:]
    copies = (embed.patches(history.latents).flatten(2, 3)[0, :, None] - truth.view(2, 24, -1)).square().mean((2, 3))
    assert (guess - truth).square().mean() < 0.7 * copies.amin(0).mean()
