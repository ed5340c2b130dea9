"""Every memory, objective and teacher, in a training step and a rollout, in each way that a GPU is used."""

import runpy

import attrs
import pytest
import torch
from helpers import DATA, ROOT, small_model
from tiny_teachers import tiny_teachers

from benchmarks.datasets.presets import FOOTAGE
from benchmarks.planning.request import as_tree
from memops import Rollout, WorldModel, attach, create_objective, create_operator, create_teacher, list_operators
from memops.config import Choice
from memops.nn.learner import Learner
from memops.registry import registry

from . import scenes

HISTORY = 20  # more than gim keeps, so that it prunes
OBJECTIVES, TEACHERS = (list(registry().entries[kind]) for kind in ("objective", "teacher"))


def tiny_model(memory="gim", **backbone):
    model = small_model(memory, layers=1, **backbone)
    model.config = attrs.evolve(model.config, sampler=attrs.evolve(model.config.sampler, steps=1))
    return model


def history_for(model):
    """Its newest frames count as generated."""
    frames = scenes.frames(HISTORY, model.codec.latent_shape)
    return attrs.evolve(frames, observed=torch.arange(HISTORY, device="cpu")[None] < HISTORY - 2)


def train_once(learner, batch, autocast):
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        loss = sum(learner.train()(batch).values())
    loss.backward()
    assert loss.isfinite()
    learned = {name: weight for name, weight in learner.named_parameters() if weight.requires_grad}
    assert [name for name, weight in learned.items() if weight.grad is None] == []
    return loss.item()


def generate(model, autocast):
    """The second chunk, which is read from a history with a generated one in it."""
    rollout = Rollout(model.eval())
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        rollout.observe(history_for(model))
        rollout.step(scenes.circling(2, start=HISTORY))
        latents = rollout.fork().step(scenes.circling(2, start=HISTORY + 2)).latents
    assert latents.isfinite().all() and not latents.is_cuda
    return latents


def train_and_generate(model, autocast):
    loss = train_once(Learner(model, {}), scenes.batch(history_for(model), chunk=2), autocast)
    return loss, generate(model, autocast)


@pytest.mark.parametrize("section", [name for name in as_tree(FOOTAGE["cpu"].items()) if name.startswith("memory ")])
def test_what_footage_changes_in_a_memory_runs_too(gpu, section):
    model = tiny_model()
    memory = Choice(section.removeprefix("memory "), as_tree(FOOTAGE["cpu"].items())[section])
    model = WorldModel.initial(attrs.evolve(model.config, memory=memory))
    train_and_generate(model.to(gpu), autocast=True)


@pytest.mark.parametrize("memory", list_operators())
def test_under_autocast_a_memory_gives_nearly_the_cpus_loss(gpu, memory):
    on_cpu, _ = train_and_generate(tiny_model(memory), autocast=False)
    on_gpu, _ = train_and_generate(tiny_model(memory).to(gpu), autocast=True)
    assert on_gpu == pytest.approx(on_cpu, rel=0.02) and on_gpu != on_cpu


@pytest.mark.parametrize("memory", list_operators())
def test_with_cuda_as_the_default_device_a_memory_gives_the_cpus_results(gpu, memory):
    on_cpu = train_and_generate(tiny_model(memory), autocast=False)
    with torch.device(gpu):
        model = tiny_model(memory)
        assert model.device == gpu
        on_gpu = train_and_generate(model, autocast=False)
    torch.testing.assert_close(on_gpu, on_cpu, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("memory", list_operators())
def test_a_memory_runs_with_bfloat16_weights_and_no_autocast(gpu, memory):
    train_and_generate(tiny_model(memory).to(gpu, torch.bfloat16), autocast=False)


@pytest.mark.parametrize("memory", list_operators())
def test_a_memory_is_cast_before_setup_and_takes_frames_that_are_all_on_the_gpu(gpu, memory):
    model = tiny_model("recent").to(gpu, torch.bfloat16)
    embed, frames = model.backbone, history_for(model)
    sizes = {"width": embed.width, "latent_shape": embed.latent_shape, "budget": model.memory.budget}
    operator = create_operator(memory, **sizes).bfloat16()
    operator.setup(embed)
    operator.to(gpu)
    moved = {name: getattr(frames, name).to(gpu) for name in ("latents", "actions", "observed", "depth")}
    frames = attrs.evolve(frames, **moved)

    state = operator.write(None, frames.take(slice(HISTORY - 2)), embed)
    state = operator.write(state, frames.take(slice(HISTORY - 2, None)), embed)
    tokens = operator.read(state, scenes.circling(2, start=HISTORY), embed, torch.Generator())
    assert tokens.values.is_cuda and tokens.values.isfinite().all()


@pytest.mark.parametrize(
    "settings",
    [{"cameras": "pose", "text_width": 8, "text_tokens": 4}, {"memory_attention": "cached"}],
    ids=["the paper's cameras and text", "cached memory"],
)
def test_the_backbones_other_paths(gpu, settings):
    with torch.device(gpu):
        generate(tiny_model(**settings), autocast=True)


@pytest.fixture(scope="module")
def teacher_configs(tmp_path_factory, tiny_vggt):
    return tiny_teachers(tmp_path_factory.mktemp("teachers")) | {"vggt": tiny_vggt}


@pytest.mark.parametrize("name", TEACHERS)
def test_a_teacher_gives_the_cpus_features_and_leaves_the_gpu_when_told(gpu, teacher_configs, name):
    teacher = create_teacher(name, size=(48, 64), **teacher_configs.get(name, {}))
    pixels, cameras, depth = torch.rand(1, 2, 3, 48, 64), scenes.circling(2), 1 + torch.rand(1, 2, 48, 64)
    on_cpu = teacher(pixels, cameras, depth)
    with torch.device(gpu):
        torch.testing.assert_close(teacher.to(gpu)(pixels.to(gpu), cameras, depth).cpu(), on_cpu, atol=1e-4, rtol=0)
    with torch.autocast("cuda", torch.bfloat16):
        autocast = teacher(pixels.to(gpu), cameras, depth.to(gpu))
    half = teacher.bfloat16()(pixels.to(gpu, torch.bfloat16), cameras, depth.to(gpu))
    for features in (autocast, half):
        assert features.is_cuda
        torch.testing.assert_close(features.float().cpu(), on_cpu, atol=0.1, rtol=0)
    network = getattr(teacher.cpu(), "network", teacher)
    assert not any(weight.is_cuda for weight in network.parameters())


@pytest.mark.parametrize("way", ["autocast", "bfloat16 weights", "default device"])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_objective_trains(gpu, name, way):
    model, grid, channels = tiny_model(), (2, 3), 5
    features = {"history": torch.randn(1, 1, *grid, channels), "target": torch.randn(1, 2, *grid, channels)}
    batch = scenes.batch(history_for(model), chunk=2, features=features)
    with torch.device(gpu if way == "default device" else "cpu"):
        objective = create_objective(name, width=model.backbone.width, grid=grid, channels=channels)
        dtype = torch.bfloat16 if way == "bfloat16 weights" else torch.float32
        train_once(Learner(model, {name: objective}).to(gpu, dtype), batch, autocast=way == "autocast")


def test_the_example_of_an_own_world_model_runs(capsys):
    runpy.run_path(ROOT / "examples/own_world_model.py")["main"](steps=1)
    assert "own memory" in capsys.readouterr().out


def test_an_attached_memory_follows_a_bfloat16_pipeline_to_the_gpu(gpu, pipeline):
    from diffusers import WanTransformer3DModel

    stock = WanTransformer3DModel.from_pretrained(pipeline / "transformer", torch_dtype=torch.bfloat16)
    attached = attach(stock, "gim", size=(32, 48), memory_frames=2)
    stock.to(gpu).enable_gradient_checkpointing()
    history = scenes.frames(5, (16, 4, 6))
    attached.observe(attrs.evolve(history, latents=history.latents.to(gpu)))
    attached.aim(scenes.circling(2, start=5))

    noisy, text = (torch.randn(shape).to(gpu, torch.bfloat16) for shape in ((1, 16, 2, 4, 6), (1, 4, 32)))
    velocity = stock(noisy, torch.tensor([500], device=gpu), text).sample
    velocity.float().square().mean().backward()
    assert velocity.dtype == torch.bfloat16 and all(weight.grad.is_cuda for weight in attached.parameters())


@pytest.mark.parametrize("attach_first", [True, False])
@torch.no_grad()
def test_an_attached_memory_computes_on_the_gpu_while_the_model_rests_on_the_host(gpu, pipeline, attach_first):
    from accelerate import cpu_offload
    from diffusers import WanTransformer3DModel

    def remember(model):
        torch.manual_seed(0)
        attached = attach(model, "gim", size=(32, 48), memory_frames=2)
        attached.observe(scenes.frames(5, (16, 4, 6)))
        attached.aim(scenes.circling(2, start=5))

    plain, offloaded = (WanTransformer3DModel.from_pretrained(pipeline / "transformer") for _ in range(2))
    remember(plain)
    steps = [remember, lambda model: cpu_offload(model, gpu)]
    for step in steps if attach_first else reversed(steps):
        step(offloaded)
    inputs = torch.randn(1, 16, 2, 4, 6), torch.tensor([500]), torch.randn(1, 4, 32)
    velocity = offloaded(*(tensor.to(gpu) for tensor in inputs)).sample
    torch.testing.assert_close(velocity.cpu(), plain(*inputs).sample, atol=1e-4, rtol=0)
    assert offloaded.proj_out.weight.is_meta and all(weight.is_cuda for weight in offloaded.memops.parameters())


def test_the_authors_checkpoint_keeps_its_time_embedding_and_memory_in_float32(gpu):
    model = WorldModel.from_pretrained(DATA / "gim-world/checkpoint").to(gpu)
    types = {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, __, output, name=name: types.update({name: output.dtype}))
    model.config = attrs.evolve(model.config, sampler=attrs.evolve(model.config.sampler, steps=1))
    generate(model, autocast=True)

    def types_in(part):
        return {dtype for name, dtype in types.items() if part in name}

    assert types_in("memory.") == types_in("time_embedder") == types_in("time_proj") == {torch.float32}
    assert types_in("attn1") == {torch.bfloat16}
