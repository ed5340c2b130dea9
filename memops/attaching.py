"""A memory in a stock diffusers model. The work is done in `backbones`, which is imported only when it is needed."""

from collections.abc import Mapping
from typing import Any

import attrs

from . import siblings
from .interfaces import MemoryOperator, Size
from .model import ModelConfig
from .registry import registry


def attach(
    transformer: Any,
    memory: str | type[MemoryOperator],
    *,
    size: Size,
    memory_frames: int = 20,
    pace: float | None = attrs.fields(ModelConfig).pace.default,
    backbone: Mapping[str, Any] | None = None,
    **config: Any,
) -> Any:
    """Give a diffusers `WanTransformer3DModel` a memory, cameras and actions, until `detach` is called on the result.

    `transformer` may also be its pipeline. Where that has two, as Wan2.2-A14B's has, both get a memory.
    `memory` is a registered name, or a class.
    `size` is the video's (height, width) in pixels, and `memory_frames` the budget in latent frames.
    Poses of any unit are scaled to `pace` metres a video frame; with None they are taken to be in metres.
    `config` holds the memory's settings, and `backbone` the Wan backbone's, such as {"cameras": "rays"}.
    The result is a `backbones.wan_attachment.Attachment`, or for two transformers one with the same methods.

    diffusers' own blocks run, so these keep working, whether they are turned on before `attach` or after:

    - Group and sequential offloading. The added weights stay on the GPU.
    - `enable_layerwise_casting` and `to(torch.bfloat16)`. The added weights stay in float32.
    - `load_lora_weights`, `add_adapter` and `fuse_qkv_projections`. The added weights are neither adapted nor frozen.
    - Gradient checkpointing, which covers the memory's blocks too.
    - `compile_repeated_blocks`, `set_attention_backend` and the first-block cache. `torch.compile` of the whole model
      gains nothing while a memory is aimed.
    - Context parallelism, if `memory_attention` is `joint` and the number of processes divides both a frame's tokens
      and the memory's.
    - `num_videos_per_prompt`. A prompt's videos share its history and its path.

    After `apply_layerwise_casting`, the model refuses to run. After `apply_group_offloading` of whole blocks to disk,
    `save` and `load` refuse. peft's `get_peft_model` freezes the added weights. So prefer the transformer's own
    methods.
    """
    return siblings.load("backbones.wan_experts").attach(
        transformer,
        memory if isinstance(memory, str) else registry().adopt("operator", memory),
        size=size,
        memory_frames=memory_frames,
        pace=pace,
        backbone_settings=backbone or {},
        memory_settings=config,
    )
