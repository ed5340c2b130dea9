"""What only a real GPU can show: diffusers' offloading with streams, xformers' kernel, and whole runs that resume."""

import pytest
import torch
from diffusers import WanTransformer3DModel
from helpers import QUICK, mind, rows, sets, weights

from memops import attach
from memops.nn import attention

from . import scenes

GROUP_OFFLOADS = {
    "leaves": {"offload_type": "leaf_level"},
    "blocks": {"offload_type": "block_level", "num_blocks_per_group": 1},
}
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and MEMOPS_REAL_GPU=1")


def remember(model):
    torch.manual_seed(0)
    attached = attach(model, "gim", size=(32, 48), memory_frames=2)
    for weight in attached.layers.parameters():
        weight.copy_(0.1 * torch.randn(weight.shape))
    attached.observe(scenes.frames(5, (16, 4, 6)))
    attached.aim(scenes.circling(2, start=5))


@pytest.mark.parametrize("use_stream", [False, True])
@pytest.mark.parametrize("attach_first", [True, False])
@pytest.mark.parametrize("options", GROUP_OFFLOADS.values(), ids=GROUP_OFFLOADS)
@torch.no_grad()
def test_group_offloading_gives_the_cpus_output(gpu, pipeline, options, attach_first, use_stream):
    plain, offloaded = (WanTransformer3DModel.from_pretrained(pipeline / "transformer") for _ in range(2))
    remember(plain)
    steps = [remember, lambda model: model.enable_group_offload(gpu, use_stream=use_stream, **options)]
    for step in steps if attach_first else reversed(steps):
        step(offloaded)
    inputs = torch.randn(1, 16, 2, 4, 6), torch.tensor([500]), torch.randn(1, 4, 32)
    for _ in range(3):  # with streams, the first call learns the order in which the later ones fetch ahead
        velocity = offloaded(*(tensor.to(gpu) for tensor in inputs)).sample
        torch.testing.assert_close(velocity.cpu(), plain(*inputs).sample, atol=1e-3, rtol=0)


def test_xformers_matches_sdpa(gpu):
    pytest.importorskip("xformers.ops")
    q, k, v = torch.randn(3, 2, 500, 12, 128, device=gpu, dtype=torch.bfloat16)
    theirs, torchs = (attention.attend(q, k, v, backend) for backend in ("xformers", "sdpa"))
    torch.testing.assert_close(theirs, torchs, atol=0.02, rtol=0)


def test_an_interrupted_training_ends_as_one_left_alone(tmp_path, probe):
    words = ["--plugin", "probe", "--memory", "probe", *QUICK, "--steps", 6, *sets(train__save_every=0)]
    assert mind(*words, "--out", tmp_path / "alone") == 0
    calls = []

    def stop_once():
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt

    probe.in_training.append(stop_once)
    assert [mind(*words, "--out", tmp_path / "stopped") for _ in range(2)] == [130, 0]
    torch.testing.assert_close(*(weights(tmp_path / run, "probe") for run in ("stopped", "alone")), atol=1e-4, rtol=0)


def test_policies_give_the_cpus_scores(tmp_path):
    words = ["--policy", "window,camera,deep-forcing", "--metrics", "psnr", *sets(world__test_clips=2)]
    scores = {}
    for device in ("cpu", "cuda"):
        assert mind(*words, "--device", device, "--out", tmp_path / device) == 0
        scores[device] = {name: row["metrics"]["psnr"] for name, row in rows(tmp_path / device).items()}
    assert scores["cuda"] == pytest.approx(scores["cpu"], abs=0.05)
