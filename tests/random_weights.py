"""Folders of random weights with the layouts and sizes of Wan2.1-1.3B and of VGGT's encoder."""

import string
from pathlib import Path

import torch

from benchmarks.speed.workloads import Size, backbone_settings
from memops.files.storage import save_tensors
from teachers.vggt import PREFIX, VggtConfig


def save_wan(folder: Path) -> None:
    """Save a pipeline. Only its text encoder is smaller than the real one: it has one layer, and knows letters."""
    from diffusers import AutoencoderKLWan, WanTransformer3DModel
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters]
    letters = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=pieces.index("<unk>")))
    letters.pre_tokenizer = pre_tokenizers.Metaspace()
    sizes = backbone_settings(Size())
    with torch.device("cuda"):
        parts = {
            "tokenizer": PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="<pad>", eos_token="</s>"),
            "text_encoder": UMT5EncoderModel(
                UMT5Config(vocab_size=len(pieces), d_model=sizes["text_width"], num_layers=1)
            ),
            "vae": AutoencoderKLWan(),
            "transformer": WanTransformer3DModel(
                num_attention_heads=sizes["heads"], ffn_dim=sizes["ffn_width"], num_layers=sizes["layers"]
            ),
        }
    for name, part in parts.items():
        part.save_pretrained(folder / name)


def vggt_shapes(d: int, layers: int) -> dict[str, tuple[int, ...]]:
    """The names and shapes of `aggregator.patch_embed`, as VGGT's source builds it."""
    shapes = {"cls_token": (1, 1, d), "pos_embed": (1, 1370, d), "register_tokens": (1, 4, d), "mask_token": (1, d)}
    layer = {"norm1": (d,), "attn.qkv": (3 * d, d), "attn.proj": (d, d), "norm2": (d,)}
    layer |= {"mlp.fc1": (4 * d, d), "mlp.fc2": (d, 4 * d)}
    affine = {f"blocks.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    for name, shape in (affine | {"patch_embed.proj": (d, 3, 14, 14), "norm": (d,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    shapes |= {f"blocks.{i}.ls{n}.gamma": (d,) for i in range(layers) for n in (1, 2)}
    return {PREFIX + name: shape for name, shape in shapes.items()}


def save_vggt(folder: Path) -> None:
    config = VggtConfig()
    weights = {name: 0.02 * torch.randn(shape) for name, shape in vggt_shapes(config.width, config.layers).items()}
    folder.mkdir()
    save_tensors(folder / "model.safetensors", weights)
