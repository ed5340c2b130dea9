"""Each built-in cache policy against its definition, and `check_policy` against the mistakes that users make."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import memops
from memops import CachePolicy, Cameras, Frames, KVCache, MemopsError, create_policy
from memops.kv.trial import TOKENS, Trial
from memops.testing import check_policy


def trial_of(policy, /, *, pace=None, path=None, **settings):
    trial = Trial(KVCache(create_policy(policy, **settings), pace=pace))
    trial.path = path or trial.path
    return trial


def choices(trial, blocks, latents=3):
    """The latents that each block attended to."""
    return [(trial.block(latents), trial.cache.attended()[0])[1] for _ in range(blocks)]


def next_entries(trial, latents=3):
    """{time: latent} for the next block, which is then run."""
    trial.begin(latents)
    (held,) = trial.cache.read(0)
    entries = dict(sorted(zip(held.times[:, 0].tolist(), held.latents[:, 0].tolist())))
    for layer, inputs in enumerate(trial.inputs(latents)):
        trial.cache.attend(layer, *inputs)
    trial.commit(latents)
    return entries


def turning(degrees, places=None):
    c2w = np.tile(np.eye(4), (len(degrees), 1, 1))
    c2w[:, :3, :3] = Rotation.from_euler("y", np.array(degrees)[:, None], degrees=True).as_matrix()
    c2w[:, 0, 3] = 0 if places is None else places
    return Cameras.from_c2w(c2w)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", memops.list_policies())
def test_built_in_policies_keep_the_contract(name):
    check_policy(name, **{"archive": 6} if name in ("camera", "worldkv", "memory") else {})


@pytest.mark.parametrize(
    ("name", "settings", "wanted"),
    [
        ("full", {"budget": 2}, {time: time for time in range(15)}),
        ("window", {"budget": 4}, {11: 11, 12: 12, 13: 13, 14: 14}),
        ("sink", {}, {time: time for time in (0, 1, 2, 9, 10, 11, 12, 13, 14)}),
        ("sink", {"budget": 1}, {14: 14}),
        ("sink", {"budget": 4, "sink": 2, "renumber": True}, {11: 0, 12: 1, 13: 13, 14: 14}),
        ("infinity-rope", {"budget": 3}, {12: 0, 13: 13, 14: 14}),
        ("rolling-sink", {}, {6: 6, 7: 7, 8: 8, 9: 8, 10: 7, 11: 6, 12: 12, 13: 13, 14: 14}),
        ("rolling-sink", {"budget": 6}, {9: 2, 10: 1, 11: 0, 12: 12, 13: 13, 14: 14}),
    ],
)
def test_the_sixth_block_of_three_sees(name, settings, wanted):
    trial = trial_of(name, **settings)
    trial.run(5, latents=3)
    assert next_entries(trial) == wanted


def test_infinity_rope_keeps_the_sink_and_two_latents_at_a_new_caption():
    trial = trial_of("infinity-rope", budget=6)
    trial.run(4, latents=3)
    assert trial.cache.change_caption() == 12
    assert next_entries(trial) == {9: 0, 10: 10, 11: 11}
    assert next_entries(trial) == {9: 0, 10: 10, 11: 11, 12: 12, 13: 13, 14: 14}


def test_uniform_leaves_no_gap_twice_as_long_as_even_spacing_would():
    for block, chosen in list(enumerate(choices(trial_of("uniform", budget=6), 50, latents=2)))[4:]:
        assert (chosen[0], chosen[-1]) == (0, 2 * block - 1)
        assert max(np.diff(chosen)) <= 2 * math.ceil(2 * block / 5)


def test_camera_brings_back_the_views_of_a_turn_ago_from_the_host():
    trial = trial_of("camera", budget=3, path=turning(range(0, 720, 30)))
    assert choices(trial, 9, latents=2)[-1] == [4, 5, 15]
    assert trial.cache.host_bytes > trial.cache.device_bytes


def test_a_full_archive_frees_repeated_views_and_not_old_ones():
    path = turning([0, 90, 180] + [270] * 30 + [90])
    assert choices(trial_of("camera", budget=2, archive=3, path=path), 34, latents=1)[-1] == [1, 32]


def test_worldkv_retrieves_the_blocks_nearest_by_shares_of_squared_distance_and_angle():
    trial = trial_of("worldkv", budget=12, sink=3, recent=3)
    poses = trial.path.c2w[0, :60].numpy().reshape(20, 3, 4, 4).mean(1)
    for block, chosen in list(enumerate(choices(trial, 20)))[5:]:
        candidates = range(1, block - 1)
        moved = np.array([np.sum((poses[one, :3, 3] - poses[block, :3, 3]) ** 2) for one in candidates])
        traces = np.array([np.trace(poses[one, :3, :3].T @ poses[block, :3, :3]) for one in candidates])
        turned = np.arccos(np.clip((traces - 1) / 2, -1, 1))
        nearest = 1 + np.argsort(moved / moved.max() + turned / turned.max())[:2]
        assert chosen == sorted(3 * one + step for one in (0, *nearest, block - 1) for step in range(3))


@pytest.mark.parametrize(
    ("degrees", "places", "settings", "bank"),
    [
        # Views are 90° wide, so a turn of 20° shows under 30% that is new, and one of 40° more.
        ([0, 20, 40, 60, 80, 0], None, {}, [2, 4]),
        ([0, 0, 0, 0, 0, 0], [0, 5, 7, 8, 14, 0], {}, [2, 4]),
        ([0, 100, 200, 250, 0, 0], None, {}, [1, 2]),  # 250° is the most covered, by 200°, and the newer of the two
        ([0, 60, 160, 260, 0, 0], None, {}, [2, 3]),  # 60° is covered by the first latent
        ([0, 0, 100, 200, 0, 0], None, {"pins": 1}, [1, 2]),
    ],
)
def test_loci_banks_new_directions_and_frees_the_most_covered(degrees, places, settings, bank):
    path = turning([*degrees, 0], places and [*places, 0])
    trial = trial_of("loci", budget=4, recent=1, path=path, **settings)
    trial.run(6, latents=1)
    assert next_entries(trial, 1) == dict(zip(range(2, 6), [0, *bank, 5]))


def test_deep_forcing_keeps_the_tokens_with_the_largest_sum_of_products_with_the_queries():
    trial = trial_of("deep-forcing", budget=6, sink=2, recent=2)
    passes = []
    for _ in range(3):
        trial.begin(3)
        passes.append(trial.inputs(3))
        for layer, inputs in enumerate(passes[-1]):
            trial.cache.attend(layer, *inputs)
        trial.commit(3)
    trial.begin(3)
    for layer in range(2):
        keys, queries = torch.cat([one[layer][1][0] for one in passes]), passes[-1][layer][0][0]
        sums = (queries.flatten(1) @ keys.flatten(1).T).sum(0)
        best = (2 * TOKENS + sums[2 * TOKENS : 7 * TOKENS].topk(2 * TOKENS).indices).sort().values.tolist()
        (held,) = trial.cache.read(layer)
        ids, order = (held.latents * TOKENS + held.cells)[:, 0].sort()
        assert ids.tolist() == [*range(2 * TOKENS), *best, *range(7 * TOKENS, 9 * TOKENS)]
        assert held.times[order, 0].tolist() == [time for time in range(3, 9) for _ in range(TOKENS)]


def test_memflow_admits_every_ninth_latent_and_frees_the_one_least_like_the_caption():
    trial, banks, matches = trial_of("memflow", budget=12), [[], []], [{}, {}]
    for start in range(0, 90, 3):
        trial.begin(3)
        for layer, (q, k, v) in enumerate(trial.inputs(3)):
            products = torch.einsum("lhd,nhd->lnh", trial.text_keys[layer][0], k[0, :TOKENS])
            matches[layer][start] = products.mean()
            if start > 9 and start % 9 == 0:  # the latent 9 before this block has just left the recent six
                banks[layer] = [*sorted(banks[layer], key=matches[layer].get)[-2:], start - 9]
            if len(banks[layer]) == 3:
                (held,) = trial.cache.read(layer)
                assert held.latents.unique().tolist() == [0, 1, 2, *sorted(banks[layer]), *range(start - 6, start)]
            trial.cache.attend(layer, q, k, v)
        trial.commit(3)
    assert set(banks[0]) != set(banks[1])


@pytest.mark.parametrize("name", ["recent", "sink", "uniform", "context-as-memory", "worldplay", "vmem"])
def test_a_memory_as_a_policy_chooses_the_frames_that_it_selects_by_itself(name):
    trial = trial_of("memory", name=name, budget=5)
    chosen = choices(trial, 8)[-1]
    content = torch.cat([trial.draw(("latents", start), 3, 4, 2, 3) for start in range(0, 21, 3)], 1)
    memory = memops.create_operator(name, width=8, latent_shape=(4, 2, 3), budget=5 * TOKENS)
    history = Frames(content, trial.path.take(slice(21)), depth=1 + content[:, :, 0].abs())
    embed, generator = memops.PatchEmbed(8, (4, 2, 3), patch=1), memops.seeds.generator("policy", 0, 21)
    tokens = memory.read(memory.write(None, history, embed), trial.path.take(slice(21, 24)), embed, generator)
    assert chosen == tokens.source.unique().tolist()


@pytest.mark.parametrize("name", ["gim", "framepack", "ssm", "ttt", "mosaic", "sweep", "survey"])
def test_a_memory_that_selects_no_whole_frames_is_refused_by_name(name):
    with pytest.raises(MemopsError, match=f"the memory {name} .* cannot serve as a policy"):
        create_policy("memory", name=name)


@pytest.mark.parametrize("name", [name for name in memops.list_policies() if create_policy(name).needs_cameras])
def test_no_choice_depends_on_the_unit_of_the_poses(name):
    def chosen(unit):
        trial = trial_of(name, budget=5, pace=0.2)
        c2w = trial.path.c2w.clone()
        c2w[..., :3, 3] *= unit
        trial.path = Cameras(c2w, trial.path.intrinsics, trial.path.times)
        return choices(trial, 14)

    assert chosen(0.01) == chosen(1) == chosen(100)


def test_settings_that_exceed_the_budget_are_refused():
    with pytest.raises(MemopsError, match="a sink of 5 and 0 recent latents exceed the budget of 4"):
        create_policy("sink", budget=4, sink=5)
    with pytest.raises(MemopsError, match="at least 1, not 0"):
        create_policy("window", budget=0)
    with pytest.raises(MemopsError, match=r"unknown policy 'windw'\. Did you mean 'window'"):
        create_policy("windw")


def nearness(past):
    return -(past.cameras.positions[0] - past.target.positions[0, :1]).norm(dim=-1)


def count_calls(self, past):
    self.calls = getattr(self, "calls", 0) + 1
    return past.latents[-1 - self.calls % 2 :][: self.budget]


def centre_cameras(self, past):
    past.cameras.positions.sub_(past.target.positions[:, :1])
    return past.latents[-self.budget :]


def note_a_set(self, past):
    past.state["seen"] = set(past.latents.tolist())
    return past.latents[-self.budget :]


CAMERAS = {"needs_cameras": True, "archive": 20}
MISTAKES = {
    "must define either `choose` or `score`": {"select": lambda self, past: past.latents},
    "must call super": {"__init__": lambda self, config, budget: None, "choose": lambda self, past: []},
    "must return a list or a tensor": {"choose": lambda self, past: None},
    r"returned \d+ latents, and the budget is": {"choose": lambda self, past: past.latents[-self.budget - 1 :]},
    r"past.latents\[mask\]": {"choose": lambda self, past: past.ages <= self.budget},
    "whole numbers, along one axis": {"choose": lambda self, past: torch.linspace(0, past.start - 1, self.budget)},
    "returned latent 0 twice": {"choose": lambda self, past: [0, *past.latents[1 - self.budget :].tolist()]},
    "latent -1, which is not held": {"choose": lambda self, past: range(past.start - self.budget, past.start)},
    "unless `archive` has room": {"choose": lambda self, past: {0, past.start // 2, past.start - 1}},
    "returns places in `past`": {**CAMERAS, "choose": lambda self, past: nearness(past).argsort()[-self.budget :]},
    "out of range.*at latent 3": {**CAMERAS, "choose": lambda self, past: past.latents[nearness(past).topk(4)[1]]},
    "needs_cameras = True": {"choose": lambda self, past: past.latents[nearness(past).argmax()][None]},
    "`archive` is 0": {"choose": lambda self, past: past.latents[-1:], "keep": lambda self, past, _: past.latents},
    "a time before": {"choose": lambda self, past: past.latents[-1:], "place": lambda self, past, _: [past.start]},
    "two equal runs differ": {"choose": lambda self, past: past.latents[torch.randperm(len(past))[: self.budget]]},
    "nothing on the policy": {"choose": count_calls},
    "choose changed `past` in place": {**CAMERAS, "choose": centre_cameras},
    "a state cannot hold a set": {"choose": note_a_set},
    "needs_text = True": {"score": lambda self, tokens: (tokens.keys * tokens.text_keys.mean(0)).sum(-1)},
    r"must return a tensor \[36\] or \[36, 2\], not \[2\]": {"score": lambda self, tokens: tokens.keys.sum((0, 2))},
    "returned NaN": {"score": lambda self, tokens: tokens.keys.sum(-1).log()},
    "keys or values in place": {"score": lambda self, tokens: tokens.keys.square_().sum(-1)},
    "depend on the tokens' order": {"score": lambda self, tokens: torch.ones_like(tokens.ages).cumsum(0)},
    "keys in bfloat16": {"score": lambda self, tokens: tokens.keys @ tokens.queries.float().mean((0, 1))},
    "fails on a GPU": {"score": lambda self, tokens: torch.rand(len(tokens), generator=tokens.generator())},
}


@pytest.mark.filterwarnings("ignore:.*never attends")
@pytest.mark.parametrize("fault", MISTAKES)
def test_check_policy_names_the_mistake(fault):
    with pytest.raises(AssertionError, match=fault):
        check_policy(type("Mine", (CachePolicy,), MISTAKES[fault]))


def test_check_policy_warns_of_a_window_at_the_wrong_end():
    with pytest.warns(UserWarning, match="never attends to the newest latent"):
        check_policy(type("Mine", (CachePolicy,), {"choose": lambda self, past: past.latents[: self.budget]}))


def test_check_policy_passes_random_scores_and_a_sink_that_small_budgets_cannot_hold():
    class Random(CachePolicy):
        sink, recent = 6, 4

        def score(self, tokens):
            return torch.rand(len(tokens), generator=tokens.generator()).to(tokens.keys.device)

    check_policy(Random)
