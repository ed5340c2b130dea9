"""What the code of Self-Forcing and its heirs computes. MEMOPS_CAUSAL_REFERENCE names another folder of vectors."""

import functools
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from memops import create_policy
from memops.causal.model import CausalModel
from memops.causal.rollout import CausalRollout

FOLDER = Path(os.environ.get("MEMOPS_CAUSAL_REFERENCE") or Path(__file__).parent / "data/causal-wan")
CONFIG = json.loads((FOLDER / "config.json").read_text())
V = load_file(FOLDER / "vectors.safetensors")
BLOCK = CONFIG["block_latents"]
PIXELS_A_CELL = 8


def batched(tensor):
    """Their [..., C, T, H, W] as our [..., 1, T, C, H, W]."""
    return tensor.transpose(-4, -3).unsqueeze(-5)


@functools.cache
def model_of(checkpoint):
    settings = {
        "model.size": (PIXELS_A_CELL * CONFIG["latent_height"], PIXELS_A_CELL * CONFIG["latent_width"]),
        "model.block": BLOCK,
        "sampler.levels": CONFIG["steps"],
        "sampler.shift": CONFIG["shift"],
        "backbone.heads": CONFIG["model"]["num_heads"],
        "backbone.eps": CONFIG["model"]["eps"],
        "backbone.text_tokens": CONFIG["model"]["text_len"],
    }
    if checkpoint == "self_forcing":
        return CausalModel.from_pretrained(FOLDER / "self_forcing_dmd.pt", settings=settings)
    settings["lora.alpha"] = CONFIG["lora"]["alpha"]
    return CausalModel.from_pretrained(FOLDER / "longlive_base.pt", lora=FOLDER / "lora.pt", settings=settings)


def policy_of(case):
    if case["policy"] == "full":
        return create_policy("full")
    budget = case["window"] - BLOCK  # their window includes the block
    if case["policy"] == "rolling_sink":
        return create_policy("rolling-sink", budget=budget)
    if case["policy"] == "window" and not case["sink"]:
        return create_policy("window", budget=budget)
    renumber = {"window": False, "window_relative": True}[case["policy"]]
    return create_policy("sink", budget=budget, sink=case["sink"], renumber=renumber)


def rollout_of(case):
    return CausalRollout(model_of(case["checkpoint"]), policy_of(case), text=V["text"][None])


def step(rollout):
    start = rollout.cache.start
    return rollout.step(noise=batched(V["noise"])[:, :, start : start + BLOCK])


def assert_matches(ours, theirs):
    torch.testing.assert_close(ours, batched(theirs), rtol=0, atol=CONFIG["tolerance"])


@pytest.mark.parametrize("name", CONFIG["cases"])
def test_a_whole_rollout_is_the_authors(name):
    case = CONFIG["cases"][name]
    rollout, blocks = rollout_of(case), []
    if case["given"]:
        blocks.append(batched(V["given_latents"]))
        rollout.observe(blocks[0])
    while rollout.cache.start < case["latents"]:
        blocks.append(step(rollout))
    assert_matches(torch.cat(blocks, 1), V[f"{name}.latents"])


def test_each_steps_estimate_is_the_authors():
    rollout, estimates = rollout_of(CONFIG["cases"]["full"]), []
    while rollout.cache.start < V["full.estimates"].shape[2]:
        step(rollout)
        estimates.append(torch.stack(rollout.estimates))
    assert_matches(torch.cat(estimates, 2), V["full.estimates"])


def test_the_network_gets_the_authors_unrounded_timesteps():
    rollout, received = rollout_of(CONFIG["cases"]["full"]), []
    layer = rollout.model.backbone.condition_embedder.timesteps_proj
    with layer.register_forward_pre_hook(lambda _, inputs: received.append(inputs[0].item())):
        step(rollout)
    assert received == pytest.approx([*V["timesteps"].tolist(), 0], abs=CONFIG["tolerance"])


def test_the_sizes_are_read_from_the_weights():
    ours, theirs = model_of("self_forcing").backbone.config, CONFIG["model"]
    assert (ours.width, ours.layers, ours.ffn_width) == (theirs["dim"], theirs["num_layers"], theirs["ffn_dim"])
    assert model_of("longlive").codec.latent_shape[0] == theirs["in_dim"]
