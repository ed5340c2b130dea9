"""An attached memory beside what people do to fit Wan on one card: offloading, casting, fusing and adapters."""

import copy
import logging
import os
import runpy
import sys
from unittest import mock

import accelerate
import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from diffusers.hooks import apply_group_offloading, apply_layerwise_casting
from helpers import ROOT, random_frames, walk
from peft import LoraConfig, get_peft_model_state_dict
from peft.tuners import lora
from test_attach import CLOSE, SHAPE, SIZE, SIZES, TARGETS, history, inputs, output, remembering

from memops import Cameras, Frames, MemopsError, attach

CPU = torch.device("cpu")
FLOAT8 = {"storage_dtype": torch.float8_e4m3fn, "compute_dtype": torch.bfloat16}


def needs(method):
    return pytest.mark.skipif(not hasattr(WanTransformer3DModel, method), reason=f"this diffusers has no {method}")


def wan(seed=0):
    torch.manual_seed(seed)
    return WanTransformer3DModel(**SIZES, num_layers=3).eval()


def with_memory(model, memory="gim", **settings):
    torch.manual_seed(1)
    return remembering(model, memory, **settings)


def group_offload(kind, disk=False, method=True):
    def offload(model, folder):
        options = {"offload_type": kind, "num_blocks_per_group": 2 if kind == "block_level" else None}
        if disk:
            if "offload_to_disk_path" not in apply_group_offloading.__code__.co_varnames:
                pytest.skip("this diffusers cannot offload to disk")
            options["offload_to_disk_path"] = str(folder)
        model.enable_group_offload(CPU, **options) if method else apply_group_offloading(model, CPU, **options)

    return offload


OFFLOADS = {
    "leaves": group_offload("leaf_level"),
    "blocks": group_offload("block_level"),
    "leaves, to disk": group_offload("leaf_level", disk=True),
    "blocks, to disk": group_offload("block_level", disk=True),
    "leaves, to disk, by function": group_offload("leaf_level", disk=True, method=False),
    "blocks, to disk, by function": group_offload("block_level", disk=True, method=False),
    "sequential": lambda model, _: accelerate.cpu_offload(model, CPU),
}


@pytest.mark.parametrize("memory", ["gim", "framepack"])  # the second starts from the patch embedding
@pytest.mark.parametrize("attach_first", [True, False], ids=["attached first", "offloaded first"])
@pytest.mark.parametrize("offload", OFFLOADS.values(), ids=OFFLOADS)
def test_offloading_changes_no_output(offload, attach_first, memory, tmp_path):
    plain, model = wan(), wan()
    stock = output(plain)
    with_memory(plain, memory)
    attached = with_memory(model, memory) if attach_first else None
    offload(model, tmp_path)
    attached = attached or with_memory(model, memory)
    for _ in range(2):  # the second call finds everything put away again
        torch.testing.assert_close(output(model), output(plain), **CLOSE)
    attached.forget()
    torch.testing.assert_close(output(model), stock)  # weights read from disk are aligned otherwise, and round so
    attached.detach()
    torch.testing.assert_close(output(model), stock)


@pytest.mark.parametrize("name", [name for name in OFFLOADS if name not in ("leaves", "blocks")])
def test_an_offloaded_models_added_weights_are_saved_whole_or_not_at_all(name, tmp_path):
    model, plain, path = wan(), wan(), tmp_path / "added.safetensors"
    attached, other = with_memory(model), remembering(plain)
    wanted = output(model)
    OFFLOADS[name](model, tmp_path)
    if name == "blocks, to disk, by function":
        with pytest.raises(MemopsError, match="offloaded to disk"):
            attached.save(path)
    else:
        attached.save(path)
        other.load(path)
        assert torch.equal(output(plain), wanted)


def half_output(model):
    noisy, timestep, text = inputs()
    with torch.no_grad():
        return model(noisy.bfloat16(), timestep, text.bfloat16()).sample.float()


@pytest.mark.parametrize("attach_first", [True, False], ids=["attached first", "cast first"])
def test_float8_storage_gives_the_output_of_the_same_rounded_weights(attach_first):
    model, rounded = wan().to(torch.bfloat16), wan().to(torch.bfloat16)
    attached = with_memory(model) if attach_first else None
    model.enable_layerwise_casting(**FLOAT8)
    attached = attached or with_memory(model)
    assert model.blocks[0].attn1.to_q.weight.dtype == torch.float8_e4m3fn
    rounded.load_state_dict({name: weight for name, weight in model.state_dict().items() if "memops" not in name})
    stock = half_output(rounded)
    with_memory(rounded)
    assert torch.equal(half_output(model), half_output(rounded))
    attached.forget()
    assert torch.equal(half_output(model), stock)
    attached.aim(walk(TARGETS))
    for weight in attached.layers.parameters():
        torch.nn.init.zeros_(weight)
    torch.testing.assert_close(half_output(model), stock, atol=0.05, rtol=0)


def test_casting_that_has_rounded_the_added_weights_is_named():
    model = wan().to(torch.bfloat16)
    with_memory(model)
    apply_layerwise_casting(model, **FLOAT8)
    with pytest.raises(MemopsError, match="rounded the memory's own weights"):
        half_output(model)


def add_lora(model, *targets):
    if "patch_embedding" in targets and not hasattr(lora.layer, "Conv3d"):
        pytest.skip("this peft cannot adapt a Conv3d")
    torch.manual_seed(2)
    model.add_adapter(LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False))


def fused_with_lora(model):
    model.fuse_qkv_projections()
    add_lora(model, "to_qkv", "to_kv")


def merged(model):
    """A model with neither adapters nor fused layers, which computes what `model` does."""
    model, plain = copy.deepcopy(model), wan()
    model.fuse_lora()
    weights = {name.replace(".base_layer", ""): weight for name, weight in model.state_dict().items()}
    for name in list(weights):
        for fused, parts in (("to_qkv.", "qkv"), ("to_kv.", "kv")):
            if fused in name and "lora" not in name:
                pieces = weights[name].chunk(len(parts))
                weights |= {name.replace(fused, f"to_{part}."): piece for part, piece in zip(parts, pieces)}
    plain.load_state_dict({name: weights[name] for name in plain.state_dict()})
    return plain


@pytest.mark.parametrize(
    "adapt",
    [
        pytest.param(lambda model: add_lora(model, "patch_embedding"), id="patch embedding"),
        pytest.param(fused_with_lora, id="fused projections", marks=needs("fuse_qkv_projections")),
    ],
)
def test_an_adapter_gives_the_output_of_its_merged_weights(adapt):
    model = wan()
    adapt(model)
    plain, stock = merged(model), output(model)
    assert not torch.allclose(stock, output(wan()), atol=1e-2)
    attached = attach(model, "gim", size=SIZE)
    attached.aim(walk(TARGETS))
    torch.testing.assert_close(output(model), stock, **CLOSE)
    attached.detach()
    with_memory(model), with_memory(plain)
    torch.testing.assert_close(output(model), output(plain), **CLOSE)


def anew(model, attached, **options):
    attached.forget()
    attached.observe(history())
    attached.aim(walk(TARGETS, seed=1))
    return output(model, **options)


@pytest.mark.parametrize("part", ["memops.memory", "patch_embedding"])
def test_a_state_is_never_read_by_other_weights_than_wrote_it(part):
    model = wan()
    attached = with_memory(model, "ssm")
    output(model)
    for weight in model.get_submodule(part).parameters():
        weight.data.add_(0.05 * torch.randn_like(weight))  # as EMA copies, unseen by torch
    attached.aim(walk(TARGETS, seed=1))
    assert torch.equal(output(model), anew(model, attached))
    with torch.no_grad():
        for weight in model.get_submodule(part).parameters():
            weight.mul_(0.9)  # as an optimiser does, which needs no new aim
    assert torch.equal(output(model), anew(model, attached))


def test_the_memory_is_read_again_when_the_patch_embeddings_adapter_is_scaled():
    model, half = wan(), {"attention_kwargs": {"scale": 0.5}}
    attached = with_memory(model)
    add_lora(model, "patch_embedding")
    output(model)
    assert torch.equal(output(model, **half), anew(model, attached, **half))


def test_unchanged_weights_write_each_frame_once(monkeypatch):
    model, written = wan(), []
    attached = with_memory(model, "ssm")
    write = attached.memory.write
    monkeypatch.setattr(attached.memory, "write", lambda *args: written.append(len(args[1])) or write(*args))
    for _ in range(2):
        output(model)
        attached.observe(random_frames(2, SHAPE))
        attached.aim(walk(TARGETS))
    assert written == [9, 2]


@pytest.fixture(scope="module")
def tiny_pipeline():
    return runpy.run_path(ROOT / "examples/stock_wan.py")["tiny_pipeline"]()


def pipeline_of(parts, **transformers):
    pipe = WanPipeline(
        **{name: getattr(parts, name) for name in ("tokenizer", "text_encoder", "vae", "scheduler")}, **transformers
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe, videos=1):
    noisy, _, text = inputs()
    options = {"height": SIZE[0], "width": SIZE[1], "num_frames": 5, "num_inference_steps": 4, "guidance_scale": 1.0}
    latents, text = noisy.expand(videos, -1, -1, -1, -1), text.expand(videos, -1, -1)
    return pipe(prompt_embeds=text, latents=latents, output_type="latent", **options).frames


@pytest.mark.skipif("transformer_2" not in WanPipeline.__init__.__code__.co_varnames, reason="needs Wan2.2's pipeline")
@pytest.mark.parametrize("given", ["the pipeline", "transformer", "transformer_2"])
def test_one_call_serves_both_transformers_of_wan_2_2(tiny_pipeline, given, tmp_path):
    def two_experts():
        return pipeline_of(tiny_pipeline, transformer=wan(0), transformer_2=wan(1), boundary_ratio=0.7)

    pipe, other = two_experts(), two_experts()
    plain = generate(pipe)
    attached = remembering(getattr(pipe, given, pipe))
    remembered = generate(pipe)
    assert pipe.transformer.memops.tokens is not None and attached.tokens is pipe.transformer_2.memops.tokens
    assert set(attached.parameters()) == {
        *pipe.transformer.memops.parameters(),
        *pipe.transformer_2.memops.parameters(),
    }

    attached.save(tmp_path / "both.safetensors")
    remembering(other).load(tmp_path / "both.safetensors")
    assert torch.equal(generate(other), remembered) and not torch.allclose(remembered, plain, atol=1e-2)
    attached.detach()
    assert torch.equal(generate(pipe), plain)


def test_the_added_weights_stay_in_float32_and_trainable(tiny_pipeline):
    donor, pipe = wan(), pipeline_of(tiny_pipeline, transformer=wan())
    add_lora(donor, "to_q", "to_k", "to_v")
    attached = with_memory(pipe.transformer)
    before, unadapted = copy.deepcopy(attached.state_dict()), output(pipe.transformer)
    pipe.load_lora_weights({f"transformer.{name}": weight for name, weight in get_peft_model_state_dict(donor).items()})
    assert not torch.allclose(output(pipe.transformer), unadapted, atol=1e-3)
    pipe.transformer.to(torch.bfloat16)
    assert pipe.transformer.dtype == torch.bfloat16 and half_output(pipe.transformer).isfinite().all()
    torch.testing.assert_close(attached.state_dict(), before, atol=0, rtol=0)
    assert all(weight.requires_grad for weight in attached.parameters())


def test_each_of_several_videos_gets_its_prompts_history_and_path(tiny_pipeline):
    pipe = pipeline_of(tiny_pipeline, transformer=wan())
    attached, alone = with_memory(pipe.transformer, "context-as-memory", backbone={"cameras": "rays"}), []
    pasts, paths = [random_frames(9, SHAPE, seed) for seed in (0, 1)], [walk(TARGETS, seed) for seed in (2, 3)]
    for past, path in [*zip(pasts, paths), (Frames.cat(pasts, 0), Cameras.cat(paths, 0))]:
        attached.forget()
        attached.observe(past)
        attached.aim(path)
        alone.append(generate(pipe, videos=len(path.c2w)))
    torch.testing.assert_close(generate(pipe, videos=4), torch.cat(alone[:2]).repeat_interleave(2, 0), **CLOSE)
    with pytest.raises(MemopsError, match="a batch of 2 paths, and the model 3 videos"):
        generate(pipe, videos=3)


@needs("compile_repeated_blocks")
def test_the_model_can_be_compiled_whole_and_one_graph_serves_every_block():
    model, graphs = wan(), []
    with_memory(model, "recent")
    wanted = output(model)
    torch.compiler.reset()
    assert torch.equal(output(torch.compile(model, backend="eager")), wanted)
    model.compile_repeated_blocks(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    torch.testing.assert_close(output(model), wanted, **CLOSE)
    assert len(graphs) == 1


def test_hooks_on_blocks_and_their_attentions_run():
    model, called = wan(), []
    with_memory(model)
    watched = [layer for block in model.blocks for layer in (block.norm1, block.attn1, block.attn2, block)]
    for layer in watched:
        layer.register_forward_hook(lambda layer, *_: called.append(layer))
    output(model)
    assert called == watched


@needs("set_attention_backend")
def test_the_models_attention_backend_is_used(monkeypatch):
    from diffusers.models import attention_dispatch

    model, backends = wan(), []
    with_memory(model)
    wanted, dispatch = output(model), attention_dispatch.dispatch_attention_fn
    for block in model.blocks:
        block.attn1.set_attention_backend("_native_math")
    monkeypatch.setattr(
        attention_dispatch, "dispatch_attention_fn", lambda *qkv, **kw: backends.append(kw) or dispatch(*qkv, **kw)
    )
    torch.testing.assert_close(output(model), wanted, **CLOSE)
    assert backends == [{"backend": "_native_math"}] * 6


def test_a_processor_of_the_users_own_is_named_and_left_in_place(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("memops"), "handlers", [caplog.handler])
    model = wan()
    model.blocks[0].attn1.processor = own = type(
        "Mine", (type(model.blocks[0].attn1.processor),), {"__module__": __name__}
    )()
    with_memory(model)
    output(model)
    assert "in place of your Mine" in caplog.text and model.blocks[0].attn1.processor is own


def _one_of_two_processes(rank, model, folder):
    from diffusers import ContextParallelConfig

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    with mock.patch("torch._C._get_accelerator", lambda: CPU), mock.patch("torch.accelerator.device_count", lambda: 1):
        model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=2))  # it expects an accelerator
    with torch.no_grad():
        torch.save(model(*inputs(), return_dict=False)[0], folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@needs("enable_parallelism")
@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="forks two processes on a CPU")
def test_context_parallelism_changes_no_output(tmp_path):
    model = wan()
    with_memory(model, "recent", backbone={"cameras": "rays", "camera_attention": "prope"})
    torch.multiprocessing.start_processes(_one_of_two_processes, (model, tmp_path), nprocs=2, start_method="fork")
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), output(model), **CLOSE)


@needs("enable_cache")
def test_a_step_cache_skips_blocks():
    hooks = pytest.importorskip("diffusers.hooks.first_block_cache")
    model, called = wan(), []
    with_memory(model)
    wanted = output(model)
    model.enable_cache(hooks.FirstBlockCacheConfig(threshold=0.2))
    model.blocks[1].ffn.register_forward_hook(lambda *_: called.append(1))
    with model.cache_context("cond"):
        for _ in range(2):
            torch.testing.assert_close(output(model), wanted, **CLOSE)
    assert called == [1]
