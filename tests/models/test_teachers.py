import pytest
import torch
import torch.nn.functional as F
from helpers import random_frames, small_model, turning, walk
from random_weights import vggt_shapes
from tiny_teachers import tiny_teachers

from memops import Cameras, MemopsError, Rollout, WorldModel, create_objective, create_teacher
from memops.interfaces import Objective, Teacher
from memops.nn.learner import Batch, Learner
from teachers.vggt import PREFIX, convert


@pytest.fixture(scope="module")
def configs(tmp_path_factory, tiny_vggt):
    models = tiny_teachers(tmp_path_factory.mktemp("teachers"))
    return models | {"vggt": tiny_vggt, "oracle": {}, "colour": {}}


@pytest.mark.parametrize("objective", ["geometry", "geometry-forcing"])
@pytest.mark.parametrize("name", ["oracle", "colour", "dinov2", "depth-anything", "vggt"])
def test_each_loss_reaches_the_encoder_and_never_the_teacher(configs, name, objective):
    teacher = create_teacher(name, size=(48, 64), **configs[name])
    head = create_objective(objective, width=64, grid=teacher.grid, channels=teacher.width)
    count = 1 if head.frames == "history" else 2
    pixels = torch.rand(1, count, 3, 48, 64, requires_grad=True)
    features = teacher(pixels, walk(count), 1 + torch.rand(1, count, 48, 64))
    assert features.shape == (1, count, *teacher.grid, teacher.width) and teacher.licence != Teacher.licence

    learner, target = Learner(small_model(), {objective: head}).train(), random_frames(2)
    batch = Batch(
        random_frames(6), target, target.latents, torch.tensor([0.5]), walk(1), {head.frames: features}, None, 0
    )
    learner(batch)[objective].backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in learner.model.memory.blocks[0].ffn.parameters())
    assert pixels.grad is None


def test_inference_builds_neither_head_nor_teacher(tmp_path, monkeypatch):
    small_model().save_pretrained(tmp_path)
    for kind in (Objective, Teacher):
        monkeypatch.setattr(kind, "__init__", lambda *_, **__: pytest.fail("built for inference"))
    rollout = Rollout(WorldModel.from_pretrained(tmp_path))
    rollout.observe(random_frames(3))
    assert len(rollout.step(walk(2))) == 2


@pytest.mark.parametrize("name", ["colour", "dinov2", "depth-anything", "vggt"])
def test_patch_and_ray_agree_in_a_portrait_frame(configs, name):
    teacher = create_teacher(name, size=(160, 90), **configs[name])
    cameras = Cameras.from_c2w(turning([0]).c2w, (0.5, 0.5 * 90 / 160, 0.5, 0.5))
    pixels = torch.full((1, 2, 3, 160, 90), 0.5)
    pixels[0, 1, :, -12:, :12] = 1  # bottom left
    plain, marked = teacher(pixels, cameras)[0]
    patch = (marked - plain).norm(dim=-1).argmax()
    rays = create_objective("geometry", width=8, grid=teacher.grid, channels=1).rays(cameras, cameras)[0, 0, :, 3:]
    through_marker = torch.tensor([(6 - 45) / 45, (154 - 80) / 45, 1.0]).double()
    assert patch == (rays[:, :2] / rays[:, 2:] - through_marker[:2]).norm(dim=1).argmin()


def test_vggts_names_and_shapes_fill_the_full_size_encoder():
    teacher = create_teacher("vggt", size=(480, 832))
    theirs = {
        name.removeprefix(PREFIX): torch.empty(shape, device="meta") for name, shape in vggt_shapes(1024, 24).items()
    }
    network = teacher.build()
    assert {k: v.shape for k, v in convert(theirs, network).items()} == {
        k: v.shape for k, v in network.state_dict().items()
    }
    assert (teacher.grid, teacher.width) == ((21, 37), 1024)


def test_real_dinov2_features_follow_a_shift():
    try:
        teacher = create_teacher("dinov2", size=(84, 112), columns=8)
        teacher.network  # noqa: B018
    except MemopsError as error:
        pytest.skip(f"needs facebook/dinov2-small: {error}")
    scene = F.interpolate(torch.rand(1, 3, 12, 20, generator=torch.Generator().manual_seed(0)), (84, 140))
    a, b = teacher(torch.stack([scene[..., :112], scene[..., 28:]], 1), walk(2))[0]
    assert F.cosine_similarity(a[:, 2:], b[:, :-2], -1).mean() > F.cosine_similarity(a, b, -1).mean()


def test_the_oracle_says_what_to_use_without_depth():
    with pytest.raises(MemopsError, match="use dinov2"):
        create_teacher("oracle", size=(8, 8))(torch.rand(1, 1, 3, 8, 8), walk(1))


def test_the_oracle_averages_over_known_depth_alone():
    teacher, pixels = create_teacher("oracle", size=(4, 4), grid=(1, 1)), torch.rand(1, 1, 3, 4, 4)
    depth = torch.tensor([[8.0, 0, 8, 8], [0, 0, 8, 8], [0, 0, 2, 2], [0, 0, 2, 0]])[None, None]
    assert teacher(pixels, walk(1), depth)[0, 0, 0, 0, 12:].exp().tolist() == pytest.approx([2, 2, 1, 0.5])


@pytest.mark.parametrize("loaded_first", [False, True])
def test_a_cast_reaches_the_teachers_network(configs, loaded_first):
    teacher, pixels = create_teacher("dinov2", size=(48, 64), **configs["dinov2"]), torch.rand(1, 1, 3, 48, 64)
    full = create_teacher("dinov2", size=(48, 64), **configs["dinov2"])(pixels, walk(1))
    if loaded_first:
        teacher(pixels, walk(1))
    torch.testing.assert_close(teacher.bfloat16()(pixels, walk(1)), full, atol=0.1, rtol=0)
    assert teacher.network.dtype == torch.bfloat16 and not teacher.state_dict()
