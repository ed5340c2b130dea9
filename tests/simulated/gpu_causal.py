"""A public causal model on a GPU: its peak at full size, and its waits. Run it with -s to see the peak."""

from unittest import mock

import pytest
import torch
from diffusers import AutoencoderKLWan
from helpers import DATA

from benchmarks.commands.causal_setup import DECODER_VALUES, Setup
from benchmarks.datasets import video
from memops import CausalModel, CausalRollout, MemopsError, create_policy, harness
from memops.causal import sampler
from memops.causal.model import CausalConfig
from memops.config import Choice

from .count import GB
from .device import computed_by
from .ledger import Ledger
from .traffic import watched


@pytest.mark.usefixtures("simulated_only")
def test_at_full_size_longlives_window_generates_on_a_12_gb_card_and_the_whole_cache_is_refused(gpu, tmp_path):
    with computed_by(Ledger()) as ledger:
        with torch.device("meta"):
            model = CausalModel(CausalConfig(backbone={}, codec=Choice("wan"), base="unused"))
            vae = AutoencoderKLWan().bfloat16()
        model.to_empty(device=gpu), vae.to_empty(device=gpu)
        assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(1.42e9, rel=0.01)

        def encode_text(base, captions, config, device, on_host):
            assert on_host
            return [torch.zeros(512, 4096) for _ in captions]

        card = {"mem_get_info": lambda _: (12 * GB - ledger.live, 12 * GB)}
        card |= dict.fromkeys(["memory_reserved", "memory_allocated"], lambda _: ledger.live)
        with (
            mock.patch.multiple(torch.cuda, **card),
            mock.patch("backbones.wan_vae.load_part", return_value=vae),
            mock.patch("backbones.wan_pipeline.encode_text", encode_text),
        ):
            # One denoising step needs as much memory as four, and the window is full after four blocks.
            options = {"caption": "a", "out": tmp_path, "settings": {"sampler.steps": 1}}
            with pytest.raises(MemopsError, match=r"full needs 69\.9 GB .+ window:budget=\d+ fits"):
                harness.generate(model, policy="full", frames=961, **options)
            made = harness.generate(model, policy="sink:budget=9", frames=57, caption_at={45: "b"}, **options)

    print(f"\npeak: {ledger.peak / GB:.2f} GB")
    assert video.probe(made.video).frames == 57
    foreseen = 2 * 1.42 * GB + 12 * model.latent_bytes(torch.bfloat16) + 2 * DECODER_VALUES * 480 * 832
    assert ledger.peak < 12 * GB and foreseen == pytest.approx(ledger.peak, rel=0.05)


@pytest.mark.parametrize("policy", ["sink", "deep-forcing"])
def test_a_causal_denoising_step_never_waits_and_agrees_with_the_cpu(gpu, policy, monkeypatch):
    def generate(device):
        settings = {"model.size": (32, 48), "backbone.heads": 2}
        setup = Setup(DATA / "causal-wan/self_forcing_dmd.pt", {"device": device, "settings": settings})
        with setup.precision():
            rollout = CausalRollout(setup.model, create_policy(policy, budget=5), text=torch.ones(1, 8, 12))
            return torch.cat([rollout.step() for _ in range(3)], 1)

    def watched_estimates(*arguments, estimates=sampler.estimates):
        with watched() as traffic:
            seen.append(traffic)
            return estimates(*arguments)

    expected, seen = generate("cpu"), []
    monkeypatch.setattr(sampler, "estimates", watched_estimates)
    assert (generate("cuda") - expected).norm() < 0.05 * expected.norm()
    assert [traffic.waits for traffic in seen] == [[]] * 3
