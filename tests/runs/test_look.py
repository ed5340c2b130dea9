"""`look`: attention against a brute-force softmax, and against what happens without the tokens."""

import pytest
import torch
from helpers import QUICK, errors, mind, sets
from PIL import Image
from scipy.stats import spearmanr

from benchmarks.commands import players
from benchmarks.commands.look import attention
from memops import harness

SHORT = {"world.test_clips": 1, "world.future": 4}
MODELS = [
    ("starter:context-as-memory", None),
    ("starter:gim", None),
    ("starter:causal", "camera"),
    ("starter:causal", "deep-forcing"),
]


def started(checkpoint, policy):
    player, (clip,) = players.load(checkpoint, policy), harness.load_clips("room", "validation", settings=SHORT)
    frames = clip.with_latents(torch.stack(list(player.model.codec.encode(clip.pixels()))), 0, 1)
    player.start(frames.take(slice(clip.mark)))
    return player, frames.take(slice(clip.mark, clip.mark + 2))


@pytest.mark.parametrize(("checkpoint", "policy"), MODELS)
def test_the_weights_are_those_that_the_kernel_applies_and_watching_changes_nothing(checkpoint, policy, monkeypatch):
    player, target = started(checkpoint, policy)
    unwatched = player.fork().step(target)
    applied, kernel = [], torch.nn.functional.scaled_dot_product_attention

    def reading_out(q, k, v, mask):
        """With the identity for its values, attention returns its own weights."""
        if attention.attention.watcher.get():
            applied.append(kernel(q, k, torch.eye(k.shape[2]).expand(*k.shape[:3], -1))[0, :, -48:, :-48])
        return kernel(q, k, v, mask)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", reading_out)
    made, _, weights = attention.measure(player, target)
    sampling = torch.stack(applied[: 3 * player.model.config.sampler.steps])  # [calls, heads, queries, past]
    expected = sampling.unflatten(2, (2, 24)).mean((0, 1, 3))
    torch.testing.assert_close(made.latents, unwatched.latents)
    torch.testing.assert_close(weights.sum(1), expected.sum(1))
    if policy is None:
        torch.testing.assert_close(weights, expected)


@pytest.mark.parametrize(("checkpoint", "policy"), MODELS)
def test_the_more_a_group_of_tokens_is_attended_to_the_more_the_output_changes_without_it(checkpoint, policy):
    player, target = started(checkpoint, policy)
    before = player.fork()
    made, ids, weights = attention.measure(player, target)
    groups = weights.mean(0).argsort().tensor_split(8)
    changes = [(attention.without(before.fork(), target, ids[group]).latents - made.latents).norm() for group in groups]
    assert spearmanr(range(8), changes).statistic > 0.7 and changes[-1] > 3 * changes[0]


def test_hiding_a_frames_tokens_is_the_same_as_a_memory_without_them():
    player, target = started("starter:context-as-memory", None)
    hidden = attention.without(player.fork(), target, torch.arange(24)).latents
    read = player.model.memory.read
    player.model.memory.read = lambda *arguments: read(*arguments).take(slice(24, None))
    torch.testing.assert_close(hidden, player.step(target).latents, atol=1e-4, rtol=0)


def test_a_policys_attention_is_laid_on_the_frames_that_it_holds(tmp_path):
    found = harness.look("starter:causal", policy="window", settings=SHORT, out=tmp_path / "look.pdf")
    assert [chunk.sources.unique().tolist() for chunk in found.chunks] == [[36, 37, 38, 39], [38, 39, 40, 41]]
    assert found.chunks[0].positions[:, 1:].amax(0).tolist() == [3, 5] and found.check > 1
    assert found.picture.read_bytes().startswith(b"%PDF")


def test_a_users_memory_needs_no_code_and_a_geometry_head_is_shown_where_there_is_one(tmp_path, capsys):
    plugin = ["--plugin", "probe"]
    assert mind(*plugin, "--memory", "probe,probe:objective=geometry", *QUICK, "--out", tmp_path) == 0
    widths = []
    for checkpoint in sorted(tmp_path.glob("rows/probe*/seed-0/checkpoint"), key=lambda path: len(str(path))):
        words = ["look", *plugin, "--checkpoint", checkpoint, *sets(world__test_clips=1), "--horizon", 2]
        assert mind(*words, "--out", tmp_path / "look.png") == 0
        widths.append(Image.open(tmp_path / "look.png").width)
    assert widths[1] / widths[0] == pytest.approx(9 / 7, abs=0.01)
    assert mind(*words, "--clip", 1, "--out", tmp_path / "look.png") == 2 and "from 0 to 0" in errors(capsys)[0]
