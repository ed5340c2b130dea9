"""The GIM-World authors' checkpoints, as settings and weights for the classes that we train."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import MemopsError, one_line
from .hub import library_class
from .storage import read_json, read_tensors

WAN = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
FIRST_DIFFUSERS_WITH_WAN = "0.33"

QUIRKS: dict[str, dict[str, Any]] = {
    "backbone": {"cameras": "pose", "pose_axes": "unreal", "origin": "first", "memory_cameras": "targets"},
    "memory": {"kernel": "up-angle", "origin": "first"},
    "sampler": {"steps": 50, "shift": 5.0, "integer_timesteps": True},
}
"""What the released weights depend on, beside thinning to `max_kernel_size` candidates."""

_WAN_WEIGHTS = re.compile(
    r"(patch_embedding|(text|time)_embedding\.[02]|time_projection\.1|head\.head)\.(weight|bias)|head\.modulation"
    r"|blocks\.\d+\.(modulation|((self|cross)_attn\.([qkvo]|norm_[qk])|norm3|ffn\.[02])\.(weight|bias))"
)


def _transformer(folder: Path) -> dict[str, Tensor]:
    """Wan's own tensors. The release ignores any others in this file."""
    single = folder / "transformer/diffusion_pytorch_model.safetensors"
    files = sorted(single.parent.glob("diffusion_pytorch_model-*.safetensors")) or [single]
    return {k: v for file in files for k, v in read_tensors(file)[0].items() if _WAN_WEIGHTS.fullmatch(k)}


def translate(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The release's two config files as the fields of a `ModelConfig`."""
    wan = read_json(folder / "transformer/config.json")
    try:
        encoder = config["memory_encoder"]
        if config.get("num_train_timesteps", 1000) != 1000:
            raise ValueError("only 1000 training timesteps are supported")
        backbone = {
            "width": wan["dim"],
            "ffn_width": wan["ffn_dim"],
            "heads": wan["num_heads"],
            "layers": wan["num_layers"],
            "freq_width": wan["freq_dim"],
            "eps": wan["eps"],
            "text_tokens": wan["text_len"],
            "text_width": _transformer(folder)["text_embedding.0.weight"].shape[1],
        }
        memory = {
            "keep": config["pruning_budget"],
            "pruning": {"information_guided": "mi", "uniform": "uniform"}[config["pruning"]],
            "max_candidates": config.get("max_kernel_size", 1500),
            "layers": encoder["num_layers"],
            "heads": encoder["num_heads"],
            "stride": encoder["compact_stride"],
            "float32": True,  # the release's memory uses bfloat16 for the attention kernel alone
        }
        return {
            "backbone": {"name": "wan", "config": backbone | QUIRKS["backbone"]},
            "memory": {"name": "gim", "config": memory | QUIRKS["memory"]},
            "codec": {"name": "wan", "config": {"channels": wan["in_dim"]}},
            "sampler": QUIRKS["sampler"],
            "pace": None,
            "base": WAN,
            "size": config["resolution"],
            "chunk": config["chunk_latents"],
            "memory_frames": encoder.get("num_memory_frames", config["chunk_latents"]),
            "perspective": {"first_person": "1st", "third_person": "3rd", None: None}[config.get("perspective")],
        }
    except MemopsError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise MemopsError(
            f"{folder}: not a whole GIM-World checkpoint ({one_line(error)}). Download it again."
        ) from None


def backbone_weights(folder: Path) -> dict[str, Tensor]:
    """The transformer, camera and action weights under the names that our backbone has for them."""
    library_class("diffusers", "WanTransformer3DModel", since=FIRST_DIFFUSERS_WITH_WAN)
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    actions = read_tensors(folder / "action_embedding.safetensors")[0]
    return {
        **convert_wan_transformer_to_diffusers(_transformer(folder)),
        **read_tensors(folder / "camera_proj.safetensors")[0],
        **{f"action_embedding.{name}": tensor for name, tensor in actions.items()},
    }
