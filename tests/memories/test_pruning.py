import numpy as np
import pytest
import torch
from helpers import turning, walk
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import pdist, squareform
from scipy.spatial.transform import Rotation

from benchmarks.speed import baseline
from memops import Cameras, MemopsError, prune
from memops.pruning.kernel import middle_distances


def exponent(cameras, budget):
    """Twice the exponent of Eq. 15, with chords and median bandwidths."""
    times = np.arange(len(cameras))[:, None] * budget / (len(cameras) - 1)
    total = squareform(pdist(times)) ** 2
    for points in (cameras.positions[0], cameras.rotations[0, ..., 2]):
        pairs = pdist(points.numpy())
        total += (squareform(pairs) / np.median(pairs[pairs > 1e-10])) ** 2
    return total


def brute_force(cameras, budget):
    """Eq. 18, with both conditional variances solved afresh for every candidate."""
    count = len(cameras)
    k = np.exp(-exponent(cameras, budget) / 2) + 1e-4 * np.eye(count)

    def variance(h, given):
        return k[h, h] - k[h, given] @ np.linalg.solve(k[np.ix_(given, given)], k[given, h])

    kept = [0, count - 1]
    while len(kept) < budget:
        rest = [i for i in range(count) if i not in kept]
        kept.append(max(rest, key=lambda h: variance(h, kept) / variance(h, [i for i in rest if i != h])))
    return sorted(kept)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(count=st.integers(30, 60), budget=st.integers(3, 24), seed=st.integers(0, 999))
def test_mi_picks_what_brute_force_picks(count, budget, seed):
    cameras = walk(count, seed)
    assert prune(cameras, budget, pose_error=0)[0].tolist() == brute_force(cameras, budget)


@pytest.mark.parametrize("seed", range(3))
def test_ignoring_frames_far_in_time_changes_no_pick(seed):
    cameras = walk(500, seed)
    c2w = cameras.c2w[0].numpy()
    assert prune(cameras, 120, kernel="up-angle")[0].tolist() == baseline.prune(c2w[:, :3, 3], c2w[:, :3, 1], 120)


def test_fps_picks_what_brute_force_picks():
    distance, kept = exponent(walk(50), 9), [0, 49]
    while len(kept) < 9:
        kept.append(int(distance[kept].min(0).argmax()))
    assert prune(walk(50), 9, "fps")[0].tolist() == sorted(kept)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 90), st.integers(1, 40), st.sampled_from(["mi", "uniform", "fps"]), st.booleans())
def test_any_history_gives_distinct_ascending_frames_with_both_ends(count, budget, rule, still):
    (kept,) = prune(turning([0] * count) if still else walk(count), budget, rule).tolist()
    assert kept == sorted(set(kept)) and len(kept) == min(count, budget)
    assert kept[0] == 0 and (budget == 1 or kept[-1] == count - 1)


def test_streamed_medians_are_exact():
    points = np.random.default_rng(0).normal(size=(700, 3)).repeat(2, 0)
    pairs = pdist(points)
    assert middle_distances(points).mean() == pytest.approx(np.median(pairs[pairs > 0]), rel=1e-12)


def test_a_level_turn_is_kept():
    cameras = turning([0] * 150 + list(np.linspace(7.2, 360, 50)))
    assert (prune(cameras, 8) >= 150).sum() >= 3


def test_identical_poses_and_a_far_origin_do_not_disturb_pruning():
    assert prune(turning([30] * 500), 20).unique().numel() == 20
    near = walk(300)
    far = near.c2w.clone()
    far[..., :3, 3] += 100_000
    assert torch.equal(prune(Cameras.from_c2w(far), 20), prune(near, 20))


@pytest.mark.parametrize(("step", "degrees"), [(0.2, 0), (0.01, 0.3), (0, 1)])
def test_a_long_stand_with_jitter_leaves_the_walk_its_share(step, degrees):
    walked = np.maximum(np.arange(1000) - 749, 0)
    c2w, rng = turning(degrees * walked).c2w[0].numpy().copy(), np.random.default_rng(0)
    c2w[:, :3, 3] = np.outer(step * walked, [0, 0, 1]) + rng.normal(0, 1e-3, (1000, 3))
    c2w[:, :3, :3] = c2w[:, :3, :3] @ Rotation.from_rotvec(rng.normal(0, 1e-3, (1000, 3))).as_matrix()
    cameras = Cameras.from_c2w(c2w)
    assert 45 <= (prune(cameras, 200) >= 750).sum() <= 55
    assert (prune(cameras, 200, pose_error=0) >= 750).sum() < 5


def test_a_wrong_rule_is_named():
    with pytest.raises(MemopsError, match="Did you mean 'fps'"):
        prune(walk(5), 3, "fpss")
