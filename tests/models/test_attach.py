"""A memory in a user's own diffusers model, and in a host's key-value cache."""

import copy
import functools
import runpy

import attrs
import pytest
import torch
from helpers import ROOT, random_frames, walk

from memops import Chunk, Frames, MemopsError, MemoryOperator, WorldModel, attach, list_operators, seeds
from memops.config import Choice
from memops.files.storage import read_tensors, write_tensors
from memops.model import ModelConfig

SIZE, SHAPE, BUDGET_FRAMES, TARGETS = (32, 48), (16, 4, 6), 4, 2
SIZES = {"num_attention_heads": 2, "attention_head_dim": 24, "text_dim": 32, "freq_dim": 16, "ffn_dim": 32}
CLOSE = {"atol": 1e-4, "rtol": 0}


@pytest.fixture
def stock():
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    return WanTransformer3DModel(**SIZES, num_layers=2).eval()


def inputs():
    generator = torch.Generator().manual_seed(1)
    noisy = torch.randn(1, SHAPE[0], TARGETS, *SHAPE[1:], generator=generator)
    return noisy, torch.tensor([700.0]), torch.randn(1, 5, SIZES["text_dim"], generator=generator)


@torch.no_grad()
def output(model, **options):
    return model(*inputs(), **options).sample


def history(count=9):
    return attrs.evolve(random_frames(count, SHAPE), depth=torch.full((1, count, *SHAPE[1:]), 3.0))


def remembering(model, memory="gim", **settings):
    """An attachment with a history and an aim, whose camera and action layers are no longer zero."""
    attached = attach(model, memory, size=SIZE, memory_frames=BUDGET_FRAMES, **settings)
    for parameter in attached.layers.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    attached.observe(history())
    attached.aim(walk(TARGETS, seed=1))
    return attached


@pytest.mark.parametrize("cameras", ["pose", "rays"])
def test_with_an_empty_memory_it_equals_the_stock_model(stock, cameras):
    before = output(stock)
    attached = attach(stock, "gim", size=SIZE, backbone={"cameras": cameras})
    assert torch.equal(output(stock), before)
    attached.aim(walk(TARGETS), torch.ones(1, TARGETS, 4, dtype=torch.long))
    torch.testing.assert_close(output(stock), before, **CLOSE)


@pytest.mark.parametrize("memory", list_operators())
def test_with_a_memory_it_equals_our_backbone_loaded_from_the_same_weights(stock, memory, tmp_path):
    stock.save_pretrained(tmp_path / "transformer")
    config = ModelConfig(
        backbone=Choice("wan", {"cameras": "rays"}),
        codec=Choice("wan"),
        memory=Choice(memory),
        base=str(tmp_path),
        size=SIZE,
        memory_frames=BUDGET_FRAMES,
    )
    ours, plain = WorldModel.initial(config).eval(), output(stock)
    attached = remembering(stock, memory, pace=None, backbone={"cameras": "rays"})
    ours.memory.load_state_dict(attached.memory.state_dict())
    for name, layer in attached.layers.items():
        block, _, rest = name.removeprefix("block").partition("_")
        path = f"blocks.{block}.{rest}" if block.isdigit() else name
        ours.backbone.get_submodule(path).load_state_dict(layer.state_dict())

    seen, cameras, actions = history(), walk(TARGETS, seed=1), torch.tensor([[[1, 0, 0, 2], [0, 2, 1, 0]]])
    attached.aim(cameras, actions)
    noisy, timestep, text = inputs()
    with torch.no_grad():
        tokens = ours.recall(ours.write(None, seen), cameras, seeds.generator(0, "read"))
        chunk = Chunk(cameras, actions, seen.cameras.take([0]), seen.cameras.take([-1]), BUDGET_FRAMES)
        expected = ours.backbone.denoise(ours.backbone.prepare(tokens, text, chunk), noisy.transpose(1, 2), timestep)
    torch.testing.assert_close(output(stock), expected.transpose(1, 2), **CLOSE)
    assert not torch.allclose(output(stock), plain, atol=1e-2)


def test_detaching_leaves_the_model_exactly_as_it_was(stock):
    def description():
        modules = {name: (module, set(vars(module)), module.training) for name, module in stock.named_modules()}
        return modules, {name: (id(weight), weight.requires_grad) for name, weight in stock.named_parameters()}

    stock.proj_out.requires_grad_(False)
    before, weights, plain = description(), copy.deepcopy(stock.state_dict()), output(stock)
    with pytest.raises(MemopsError, match="unknown setting"):
        attach(stock, "gim", size=SIZE, kep=3)
    attached = remembering(stock)
    output(stock)
    attached.detach()
    assert description() == before
    torch.testing.assert_close(stock.state_dict(), weights, atol=0, rtol=0)
    assert torch.equal(output(stock), plain)


@pytest.mark.parametrize("memory", ["gim", "ssm"])
def test_training_reaches_all_that_was_added_and_recomputing_changes_no_gradient(stock, memory):
    attached = remembering(stock.train(), memory)
    assert set(attached.parameters()) < set(stock.parameters())
    output(stock)  # what a call without gradients leaves behind must not be reused

    def gradients():
        stock.zero_grad()
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(1) or tensor, lambda tensor: tensor):
            loss = stock(*inputs()).sample.square().mean()
        loss.backward()
        return {name: weight.grad for name, weight in stock.named_parameters()}, len(saved)

    held, saved_when_held = gradients()
    stock.enable_gradient_checkpointing()
    recomputed, saved_when_recomputed = gradients()
    assert [name for name, gradient in held.items() if gradient is None] == []
    torch.testing.assert_close(recomputed, held)
    assert saved_when_recomputed < saved_when_held / 2


def test_a_pipeline_reads_the_memory_once_a_chunk_and_sees_new_frames(stock, monkeypatch):
    pipe = runpy.run_path(ROOT / "examples/stock_wan.py")["tiny_pipeline"]()
    pipe.transformer, text = stock, inputs()[2]

    def generate():
        options = {"height": SIZE[0], "width": SIZE[1], "num_frames": 5, "num_inference_steps": 3}
        texts = {"prompt_embeds": text, "negative_prompt_embeds": 0 * text}
        return pipe(**texts, **options, latents=inputs()[0], output_type="latent").frames

    plain, attached, reads = generate(), remembering(stock, "recent"), []
    read = attached.memory.read
    monkeypatch.setattr(attached.memory, "read", lambda *args: reads.append(1) or read(*args))
    first = generate()
    attached.observe(Frames(first.transpose(1, 2), walk(TARGETS, seed=1)))
    second = generate()
    assert len(reads) == 2 and attached.tokens.source.max() == len(history()) + TARGETS - 1
    assert not torch.allclose(first, plain) and not torch.allclose(first, second)
    attached.detach()
    assert torch.equal(generate(), plain)


def test_what_was_added_is_saved_and_loaded_alone(stock, tmp_path):
    attached, path = remembering(stock), tmp_path / "added.safetensors"
    trained = output(stock)
    attached.save(path)
    attached.detach()

    other = remembering(stock, keep=5)
    with pytest.raises(MemopsError, match=r"memory.keep: 200 → 5"):
        other.load(path)
    other.detach()
    again = remembering(stock)
    assert not torch.allclose(output(stock), trained)
    again.load(path)
    assert torch.equal(output(stock), trained)
    assert not any("attn1" in name for name in again.state_dict())


def test_poses_may_be_in_any_unit_unless_the_weights_were_made_for_metres(stock, tmp_path):
    def in_unit(scale):
        frames, targets = random_frames(9, SHAPE), walk(TARGETS, seed=1)
        for cameras in (frames.cameras, targets):
            cameras.c2w[..., :3, 3] *= scale
        attached.forget()
        attached.observe(frames)
        attached.aim(targets)
        return output(stock)

    attached, path = remembering(stock), tmp_path / "added.safetensors"
    torch.testing.assert_close(in_unit(100), in_unit(1), **CLOSE)
    attached.save(path)
    weights, notes = read_tensors(path)
    del notes["attached"]["pace"]  # as files were before there was one
    write_tensors(path, weights, notes)
    attached.load(path)
    assert not torch.allclose(in_unit(100), in_unit(1), atol=1e-2)


def test_a_model_loaded_in_bfloat16_runs_as_it_is(stock, tmp_path):
    stock.save_pretrained(tmp_path)
    half = type(stock).from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    remembering(stock).save(tmp_path / "added.safetensors")
    remembering(half).load(tmp_path / "added.safetensors")
    noisy, timestep, text = inputs()
    result = half(noisy.bfloat16(), timestep, text.bfloat16()).sample
    assert result.dtype == half.dtype == torch.bfloat16
    torch.testing.assert_close(result.float(), output(stock), atol=0.1, rtol=0)


def test_an_adapter_added_later_is_used_at_its_scale(stock):
    from peft import LoraConfig

    plain = output(stock)
    attached = attach(stock, "recent", size=SIZE)
    stock.add_adapter(LoraConfig(r=2, target_modules=["to_q", "proj_out"], init_lora_weights=False))
    adapted = output(stock, attention_kwargs={"scale": 0.5})
    attached.aim(walk(TARGETS))
    torch.testing.assert_close(output(stock, attention_kwargs={"scale": 0.5}), adapted, **CLOSE)
    assert not torch.allclose(adapted, plain, atol=1e-2)


def test_hooks_added_after_attaching_keep_working_before_and_after_detaching(stock):
    from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

    plain, attached = output(stock), remembering(stock)
    remembered = output(stock)
    add_hook_to_module(stock, ModelHook())
    assert torch.equal(output(stock), remembered)
    attached.detach()
    assert torch.equal(output(stock), plain)
    remembering(stock)
    again = output(stock)
    remove_hook_from_module(stock)
    assert torch.equal(output(stock), again) and not torch.allclose(again, plain)


def test_a_wrapper_of_an_unknown_kind_is_kept_on_detaching_and_refused_on_attaching(stock):
    plain, attached = output(stock), remembering(stock)
    stock.forward = functools.partial(stock.forward)
    attached.detach()
    assert torch.equal(output(stock), plain)
    with pytest.raises(MemopsError, match="Attach before that"):
        attach(stock, "gim", size=SIZE)


def test_a_class_is_attached_without_registering_and_its_own_loss_is_at_hand(stock):
    class First(MemoryOperator):
        def read(self, state, target, embed, generator):
            return self.select(state, [0], embed)

        def losses(self, state, history, embed):
            return {"size": embed.patches(history.latents).square().mean()}

    attached = remembering(stock, First)
    stock(*inputs())
    assert attached.tokens.source.unique().tolist() == [0] and attached.losses["size"].requires_grad


def test_a_deep_copy_has_a_memory_of_its_own(stock):
    attached = remembering(stock)
    twin, remembered = copy.deepcopy(stock), output(stock)
    attached.detach()
    torch.nn.init.zeros_(stock.blocks[0].attn1.to_v.weight)
    assert torch.equal(output(twin), remembered)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model, attached: attach(model, "recent", size=SIZE), "already has a memory"),
        (lambda model, attached: attach(model.blocks, "recent", size=SIZE), "not a ModuleList"),
        (lambda model, attached: attached.observe(random_frames(16, (3, 4, 6))), r"transpose\(1, 2\)"),
        (lambda model, attached: attached.observe(inputs()[0]), "takes memops.Frames"),
        (lambda model, attached: attached.aim(torch.eye(4)), "must be memops.Cameras"),
        (lambda model, attached: attached.aim(walk(3)) or output(model), "num_frames=9"),
        (lambda model, attached: attached.aim(walk(2), torch.zeros(1, 3, 4)), "actions must have shape"),
        (lambda model, attached: attached.forget() or attached.observe(history()) or output(model), "Call aim"),
        (lambda model, attached: model(torch.zeros(1, 16, 2, 8, 8), *inputs()[1:]), "32 high and 48 wide"),
    ],
)
def test_mistakes_are_named(stock, mistake, message):
    attached = remembering(stock)
    with pytest.raises(MemopsError, match=message):
        mistake(stock, attached)


def test_an_image_to_video_model_is_refused(stock):
    with pytest.raises(MemopsError, match="not a text-to-video model"):
        attach(type(stock)(**SIZES, num_layers=1, in_channels=36), "gim", size=SIZE)


def test_the_stock_wan_example_runs(tmp_path, capsys):
    runpy.run_path(ROOT / "examples/stock_wan.py")["main"](steps=2, out=tmp_path / "memory.safetensors")
    assert "generated latents 10 to 11 from 12 memory tokens" in capsys.readouterr().out
    assert (tmp_path / "memory.safetensors").exists()
