"""The parts of a Wan2.1 pipeline in diffusers' layout, each loaded when it is needed."""

import html
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memops import MemopsError
from memops.files import hub
from memops.files.release import FIRST_DIFFUSERS_WITH_WAN, WAN
from memops.files.storage import read_json

from .wan_conditions import WanConfig

_HEAD_WIDTH = 128


def diffusers_class(name: str) -> Any:
    """One of diffusers' Wan classes, or an error that says which version has it."""
    return hub.library_class("diffusers", name, since=FIRST_DIFFUSERS_WITH_WAN)


def _locate(base: str | None, part: str) -> Path:
    if base is None:
        raise MemopsError(f"Wan's {part} comes from a pretrained pipeline. Set base to its folder or hub id.")
    try:
        return hub.locate(base, part)
    except hub.MissingSubfolder:
        # The usual cause is Wan's original download, which holds Wan2.1_VAE.pth and no folder for each part.
        raise MemopsError(
            f"{base}: has no folder '{part}', so it is not a whole pipeline in diffusers' layout. "
            f"Wan's original layout cannot be read: set base to the copy whose name ends in -Diffusers, such as {WAN}."
        ) from None


def load_part(cls: Any, base: str | None, part: str, dtype: torch.dtype = torch.float32) -> Any:
    return hub.load_model(cls, _locate(base, part), dtype=dtype)


def half_on_gpu(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def build_transformer(config: WanConfig, channels: int) -> Any:
    return diffusers_class("WanTransformer3DModel")(
        patch_size=(1, config.patch, config.patch),
        num_attention_heads=config.heads,
        attention_head_dim=config.width // config.heads,
        in_channels=channels,
        out_channels=channels,
        text_dim=config.text_width or 1,
        freq_dim=config.freq_width,
        ffn_dim=config.ffn_width,
        num_layers=config.layers,
        eps=config.eps,
    )


def load_transformer(base: str, config: WanConfig, channels: int) -> tuple[Any, WanConfig]:
    """The pretrained transformer, and `config` with its sizes."""
    stock = load_part(diffusers_class("WanTransformer3DModel"), base, "transformer")
    return stock.requires_grad_(True), with_sizes_of(stock, config, channels, where=base)


def with_sizes_of(stock: Any, config: WanConfig, channels: int, where: str) -> WanConfig:
    """`config` with the sizes of a `WanTransformer3DModel`, which must denoise latents of `channels` from text."""
    own = stock.config
    if own.in_channels != channels or (own.out_channels or channels) != channels or own.image_dim is not None:
        raise MemopsError(f"{where}: not a text-to-video model of {channels} channels. Use a Wan2.1 T2V pipeline.")
    frames, rows, columns = own.patch_size
    if frames != 1 or rows != columns:
        raise MemopsError(f"{where}: its patches are {frames}×{rows}×{columns}, and must be squares of one frame")
    return attrs.evolve(
        config,
        width=own.num_attention_heads * own.attention_head_dim,
        ffn_width=own.ffn_dim,
        heads=own.num_attention_heads,
        layers=own.num_layers,
        patch=rows,
        freq_width=own.freq_dim,
        text_width=own.text_dim,
        eps=own.eps,
    )


def with_diffusers_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename a transformer's weights from Wan's original names. `weights` is emptied."""
    diffusers_class("WanTransformer3DModel")
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    return convert_wan_transformer_to_diffusers(weights)


def count_heads(base: str | None, width: int) -> int | None:
    """Give the heads of a transformer this wide: as in the pipeline in the folder `base`, or else as in any Wan2.1."""
    path = Path(base or "").expanduser() / "transformer" / "config.json"
    own = read_json(path) if base and path.is_file() else {}
    if own.get("num_attention_heads", 0) * own.get("attention_head_dim", 0) == width:
        return own["num_attention_heads"]
    return None if width % _HEAD_WIDTH else width // _HEAD_WIDTH


def add_lora(blocks: nn.Module, rank: int) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    targets = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), blocks)


@torch.no_grad()
def encode_text(
    base: str | None, captions: Sequence[str], config: WanConfig, device: torch.device, *, on_host: bool = False
) -> list[Tensor]:
    """Give umT5's output for each caption, padded with zeros. The encoder is released on return.

    Its weights take 11 GB in bfloat16. `on_host` keeps them off the `device`, whose precision they still have.
    """
    if not captions:
        return []
    from transformers import AutoTokenizer, UMT5EncoderModel

    tokenizer = AutoTokenizer.from_pretrained(_locate(base, "tokenizer"), trust_remote_code=False)
    encoder = load_part(UMT5EncoderModel, base, "text_encoder", half_on_gpu(device))
    encoder.to("cpu" if on_host else device)
    if encoder.config.d_model != config.text_width:
        raise MemopsError(
            f"{base}: its text encoder is {encoder.config.d_model} wide, and the transformer reads "
            f"{config.text_width}. Set base to the pipeline that this model was trained from."
        )
    embeddings = []
    for caption in captions:
        clean = " ".join(html.unescape(caption).split())
        ids = tokenizer(clean, truncation=True, max_length=config.text_tokens, return_tensors="pt").input_ids
        hidden = encoder(ids.to(encoder.device)).last_hidden_state[0].float().cpu()
        embeddings.append(F.pad(hidden, (0, 0, 0, config.text_tokens - len(hidden))))
    return embeddings
