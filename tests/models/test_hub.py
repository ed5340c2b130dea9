"""Pretrained models that cannot be had get their cause and their remedy."""

import errno
from unittest import mock

import pytest
import torch
from huggingface_hub import errors

from backbones import wan_pipeline
from backbones.wan_conditions import WanConfig
from memops import MemopsError
from memops.files import hub

PREAMBLE = "401 Client Error. (Request ID: Root=1-0123456789abcdef) " * 3


def refusal(kind):
    return kind(PREAMBLE, response=mock.MagicMock(headers={}))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (refusal(errors.GatedRepoError), "gated model. Accept its terms at https://huggingface.co/owner/name, and set"),
        (refusal(errors.RepositoryNotFoundError), "nor such a model on Hugging Face. Check the name"),
        (refusal(errors.RevisionNotFoundError), "has no revision 'v9'"),
        (OSError(errno.ENOSPC, "No space left on device"), "the disk that holds .+ is full.+HF_HOME"),
        (ConnectionError(PREAMBLE + "no route"), "no route.+download it elsewhere"),
    ],
    ids=["gated", "unknown", "revision", "full disk", "offline"],
)
def test_a_failed_download_names_its_cause(error, message, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(MemopsError, match=message):
        hub.locate("owner/name", revision="v9")


def test_wans_original_download_is_told_from_the_diffusers_one(tmp_path):
    for name in ("config.json", "diffusion_pytorch_model.safetensors", "Wan2.1_VAE.pth"):
        (tmp_path / name).touch()
    with pytest.raises(MemopsError, match=r"original layout cannot be read.+Wan2.1-T2V-1.3B-Diffusers"):
        wan_pipeline.load_transformer(str(tmp_path), WanConfig(), 16)


def test_the_backbone_says_which_diffusers_it_needs(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda library: "0.31.0")
    with pytest.raises(MemopsError, match=r"needs diffusers 0.33 or newer, and 0.31.0 is installed"):
        wan_pipeline.build_transformer(WanConfig(), 16)


def test_both_libraries_load_in_the_precision_asked_for(pipeline):
    from diffusers import AutoencoderKLWan
    from transformers import UMT5EncoderModel

    for cls, part in ((AutoencoderKLWan, "vae"), (UMT5EncoderModel, "text_encoder")):
        assert wan_pipeline.load_part(cls, str(pipeline), part, torch.bfloat16).dtype == torch.bfloat16
