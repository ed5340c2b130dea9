import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import shared, turning, walk
from scipy.spatial.transform import Rotation
from torchmetrics.functional.image import structural_similarity_index_measure

from benchmarks.datasets.worlds.clips import WorldConfig, make_clip
from benchmarks.evaluation.metrics import pixels
from benchmarks.evaluation.metrics.perceptual import Dino, Lpips
from benchmarks.evaluation.metrics.poses import by_action, relative_pose_errors
from benchmarks.evaluation.metrics.reprojection import cycle_error
from benchmarks.evaluation.metrics.ssim import ssim
from memops import Cameras, MemopsError

CPU = torch.device("cpu")


@pytest.mark.parametrize("size", [(11, 11), (48, 64), (37, 301)])
def test_ssim_matches_torchmetrics_in_float64(size):
    torch.manual_seed(0)
    a = F.interpolate(torch.rand(3, 3, 5, 7), size, mode="bilinear")
    b = (a + torch.tensor([0.0, 0.01, 0.3]).view(3, 1, 1, 1) * torch.randn_like(a)).clamp(0, 1)
    wanted = structural_similarity_index_measure(a.double(), b.double(), data_range=1.0, reduction="none")
    torch.testing.assert_close(ssim(a, b), wanted, atol=1e-4, rtol=0)


def test_psnr_is_a_mean_over_frames_with_a_cap():
    truth = torch.zeros(2, 3, 8, 8)
    assert pixels.psnr(truth + torch.tensor([0.1, 0.01]).view(2, 1, 1, 1), truth).mean() == pytest.approx(30.0)
    assert pixels.psnr(truth, truth).tolist() == [100, 100]


@torch.no_grad()
def test_lpips_sees_minus_one_to_one_and_refuses_0_to_255():
    from torchvision.models import AlexNet

    trunk = {f"features.{name}": tensor for name, tensor in AlexNet().features.state_dict().items()}
    distance, (a, b) = Lpips(trunk, CPU), torch.rand(2, 2, 3, 48, 64)
    assert torch.equal(distance.network.net.slice2[1].weight, trunk["features.3.weight"])
    torch.testing.assert_close(distance(a, b), distance.network(a, b, normalize=True).flatten())
    assert not torch.allclose(distance(a, b), distance.network(a, b).flatten())
    with pytest.raises(MemopsError, match=r"floats in \[0, 1\]"):
        distance(255 * a, 255 * b)


@torch.no_grad()
def test_the_dino_distance_is_over_unit_patch_features(tmp_path):
    from transformers import DINOv3ViTConfig, DINOv3ViTModel

    config = DINOv3ViTConfig(
        hidden_size=32, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, num_register_tokens=4
    )
    (model := DINOv3ViTModel(config).eval()).save_pretrained(tmp_path)
    images = torch.rand(2, 3, 224, 224)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    a, b = model((images - mean) / std).last_hidden_state[:, 5:]
    wanted = (2 - 2 * F.cosine_similarity(a, b)).mean() / 32
    torch.testing.assert_close(Dino(str(tmp_path), False, CPU)(images[:1], images[1:])[0], wanted)


@pytest.mark.parametrize("source", ["random", "office"])
def test_rpe_agrees_with_evo(source):
    from evo.core import metrics, trajectory

    true = (
        walk(97).c2w[0].numpy() if source == "random" else np.loadtxt(shared("data/office/poses.txt")).reshape(-1, 4, 4)
    )
    true[:, :3, :3] = Rotation.from_matrix(true[:, :3, :3]).as_matrix()
    rng, noisy = np.random.default_rng(0), true.copy()
    noisy[:, :3, :3] @= Rotation.from_rotvec(rng.normal(0, 0.01, (len(true), 3))).as_matrix()
    noisy[:, :3, 3] = 0.3 * (noisy[:, :3, 3] + rng.normal(0, 0.02, (len(true), 3)))
    noisy = walk(9).c2w[0, -1].numpy() @ noisy
    reference, estimate = (trajectory.PosePath3D(poses_se3=list(poses.copy())) for poses in (true, noisy))
    scale = estimate.align(reference, correct_scale=True)[2]
    ours = relative_pose_errors(noisy, true)
    assert ours.scale == pytest.approx(scale)
    for relation, found in (("translation_part", ours.translation), ("rotation_angle_deg", ours.rotation)):
        rpe = metrics.RPE(metrics.PoseRelation[relation], delta=1, delta_unit=metrics.Unit.frames)
        rpe.process_data((reference, estimate))
        np.testing.assert_allclose(found, rpe.error, atol=1e-6)


def test_rpe_is_defined_for_straight_and_still_paths():
    still = turning([0] * 20).c2w[0].numpy()
    line = still.copy()
    line[:, 2, 3] = 0.1 * np.arange(20)
    same = relative_pose_errors(line, line)
    assert max(same.translation.max(), same.rotation.max()) < 1e-9
    pans = relative_pose_errors(*(turning(sign * 0.25 * np.arange(20)).c2w[0].numpy() for sign in (-1, 1)))
    assert pans.rotation.mean() == pytest.approx(0.5) and pans.scale is None
    assert relative_pose_errors(line, still).translation.mean() == pytest.approx(0.1)
    groups = by_action(relative_pose_errors(line[:4], still[:4]), [[1, 0, 0, 0], [0, 0, 0, 2], [1, 0, 0, 2]])
    assert {name: group["count"] for name, group in groups.items() if "act:" not in name} == {
        "overall": 3, "translation": 1, "rotation": 1, "other": 1
    }  # fmt: skip


@pytest.mark.parametrize("source", ["built-in", "tartanair"])
def test_reprojection_is_below_a_pixel_and_rises_when_disturbed(source):
    if source == "built-in":
        clip = make_clip(WorldConfig(), "1st", "train", 1, (48, 64))
        cameras, depth = clip.cameras, torch.stack(list(clip.footage.depth()))
    else:
        views = np.load(shared("data/tartanair/views.npz"))
        depth, k = torch.from_numpy(views["depth"]).float(), views["K"]
        lens = np.array([k[0, 0], k[1, 1], k[0, 2] + 0.5, k[1, 2] + 0.5]) / np.tile(depth.shape[:0:-1], 2)
        cameras = Cameras.from_c2w(views["c2w"], lens)
    true = cycle_error(cameras, depth)
    assert true.error * np.hypot(*depth.shape[1:]) < 1 and true.overlap > 0.3
    generator, moved = torch.Generator().manual_seed(0), cameras.c2w.clone()
    moved[..., :3, 3] += 0.5 * torch.randn(1, len(cameras), 3, generator=generator)
    assert cycle_error(Cameras(moved, cameras.intrinsics, cameras.times), depth).error > 1.5 * true.error
    assert (
        cycle_error(cameras, depth * torch.randn(len(depth), 1, 1, generator=generator).mul(0.5).exp()).error
        > 1.5 * true.error
    )
