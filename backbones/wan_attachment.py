"""A memory attached to a user's own `WanTransformer3DModel`. `memops.attach` makes one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from memops import Cameras, Chunk, Frames, MemopsError, Tokens, WorldModel, seeds
from memops.calls import check_target
from memops.checks import check_actions
from memops.config import Choice, differences, structure, unstructure
from memops.interfaces import Size
from memops.model import ModelConfig
from memops.registry import configure
from memops.storage import check_format, load_strictly, read_tensors, write_tensors

from .wan_stock import Borrowed, check_plain
from .wan_vae import WanVae, WanVaeConfig

FORMAT = 1
_NAME_IN_MODEL = "memops"
_ACTION_AXES = 4


@attrs.frozen(eq=False)
class _Aim:
    cameras: Cameras
    actions: Tensor
    seed: int


class Attachment(nn.Module):
    """What was added to a transformer: the `memory`, and the `layers` that read cameras and actions.

    It is a submodule of the transformer, so it moves, trains and is synchronised with it. `observe` a history and
    `aim` at the targets; then call the transformer, or its pipeline, as before.
    """

    def __init__(
        self,
        transformer: Any,
        memory: str,
        *,
        size: Size,
        memory_frames: int,
        backbone_settings: Mapping[str, Any],
        memory_settings: Mapping[str, Any],
    ) -> None:
        super().__init__()
        if hasattr(transformer, _NAME_IN_MODEL):
            raise MemopsError(f"this model already has a memory. Call its {_NAME_IN_MODEL}.detach() first.")
        check_plain(transformer, leftover_of=Attachment)
        config = ModelConfig(
            backbone=Choice("wan"),
            codec=Choice("wan"),
            memory=Choice(memory, dict(memory_settings)),
            size=(size[0], size[1]),
            memory_frames=memory_frames,
        )
        codec = WanVae(WanVaeConfig(), size=config.size)  # it gives the latents' shape, and is never loaded
        self._borrowed = Borrowed(transformer, backbone_settings, codec.latent_shape)
        model = WorldModel(config, codec, self._borrowed.backbone)
        self._model: WorldModel
        vars(self)["_model"] = model  # not as a submodule, since it holds the transformer's own layers

        self.memory, self.layers = model.memory, self._borrowed.new_layers
        self.to(transformer.patch_embedding.weight.device).train(transformer.training)
        self.memory.setup(model.backbone)
        for block in self.memory.repeated_blocks():
            self._borrowed.recompute_when_asked(block)
        self.forget()

        # Last, so that a failure above leaves the model untouched.
        self._replaced_forward = vars(transformer).get("forward")
        transformer.add_module(_NAME_IN_MODEL, self)
        transformer.forward = self._denoise

    def detach(self) -> None:
        """Take out all that was added. The model's own weights stay as they are, trained or not."""
        transformer = self._borrowed.transformer
        if not self._is_attached():
            return
        delattr(transformer, _NAME_IN_MODEL)
        if transformer.forward != self._denoise:
            return  # something has wrapped it since. It stays in place, and passes every call through.
        del transformer.forward
        if self._replaced_forward is not None:
            transformer.forward = self._replaced_forward

    def _is_attached(self) -> bool:
        return getattr(self._borrowed.transformer, _NAME_IN_MODEL, None) is self

    def forget(self) -> None:
        """Drop the history and the aim. The model then computes what it would with nothing attached."""
        self._history: list[Frames] = []
        self._aim: _Aim | None = None
        self.tokens: Tokens | None = None
        """What the memory gave in the latest call, for an objective's `Evidence`."""
        self.losses: dict[str, Tensor] = {}
        """The memory's own training losses in the latest call with gradients, by name."""
        self._drop_reused()

    def _drop_reused(self) -> None:
        """Without gradients, each frame is written once and each aim read once, however many steps follow."""
        self._state: Any = None
        self._parts_written = 0
        self._tokens_are_current = False

    def observe(self, frames: Frames) -> None:
        """Add frames to the history. Their latents are [B, T, C, H, W], where diffusers' are [B, C, T, H, W]."""
        if not isinstance(frames, Frames):
            raise MemopsError(f"observe takes memops.Frames, not {type(frames).__name__}")
        shape = self._model.codec.latent_shape
        if frames.latents.shape[2:] != shape or not len(frames):
            raise MemopsError(
                f"latents must be [B, T ≥ 1, {str(shape)[1:-1]}], not {list(frames.latents.shape)}. "
                "For diffusers' latents, use transpose(1, 2)."
            )
        if self._history and len(frames.latents) != len(self._history[0].latents):
            raise MemopsError("these frames and the history are batches of different sizes. Call forget first.")
        actions = None if frames.actions is None else frames.actions.cpu()
        latents = frames.latents.to("cpu", torch.float32)
        self._history.append(attrs.evolve(frames, latents=latents, actions=actions).clone())
        self._tokens_are_current = False

    def aim(self, cameras: Cameras, actions: Tensor | None = None, *, seed: int = 0) -> None:
        """Give a camera, and `actions` [B, L, 4], to each latent frame that the next calls denoise.

        No actions means idle. `seed` is for memories that draw random numbers.
        """
        check_target(cameras)
        shape = (*cameras.times.shape, _ACTION_AXES)
        if actions is None:
            actions = torch.zeros(shape, dtype=torch.long, device="cpu")
        if actions.shape != shape:
            raise MemopsError(f"actions must have shape {list(shape)}, not {list(actions.shape)}")
        check_actions(actions)
        self._aim = _Aim(cameras.clone(), actions.clone(), seed)
        self._tokens_are_current = False

    def _denoise(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_image: Tensor | None = None,
        return_dict: bool = True,
        attention_kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Stands in for the transformer's `forward`, with its arguments."""
        from diffusers.models.modeling_outputs import Transformer2DModelOutput

        transformer = self._borrowed.transformer
        if not self._is_attached() or (self._aim is None and not self._history):
            inputs = (hidden_states, timestep, encoder_hidden_states, encoder_hidden_states_image)
            return type(transformer).forward(
                transformer, *inputs, return_dict=return_dict, attention_kwargs=attention_kwargs
            )

        noisy = hidden_states.transpose(1, 2)
        aim = self._aim_for(noisy, timestep)
        chunk = Chunk(aim.cameras, aim.actions, start=self._model.config.memory_frames)
        backbone = self._borrowed.backbone
        with self._borrowed.running(lora_scale=(attention_kwargs or {}).get("scale", 1.0)):
            if self._history:
                first, newest = self._history[0].cameras.take([0]), self._history[-1].cameras.take([-1])
                chunk = attrs.evolve(chunk, first=first, newest=newest)
                self._recall(aim)
            prepared = backbone.prepare(self.tokens, encoder_hidden_states, chunk)
            velocity = backbone.denoise(prepared, noisy, timestep.expand(len(noisy)))
        sample = velocity.transpose(1, 2).contiguous()
        return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)

    def _aim_for(self, noisy: Tensor, timestep: Tensor) -> _Aim:
        """The aim, if it and the history suit the latents `noisy` [B, L, C, H, W]."""
        if self._aim is None:
            raise MemopsError("the memory has a history but no target. Call aim(cameras) before the model.")
        if timestep.ndim > 1:
            raise MemopsError("an attached model takes one timestep a video, not one a token")
        if noisy.shape[2:] != self._model.codec.latent_shape:
            height, width = self._model.config.size
            raise MemopsError(
                f"the memory was attached for videos {height} high and {width} wide, whose latents are "
                f"{list(self._model.codec.latent_shape)}, not {list(noisy.shape[2:])}"
            )
        videos, frames = self._aim.cameras.times.shape
        if noisy.shape[:2] != (videos, frames):
            raise MemopsError(
                f"aim was given {videos} × {frames} cameras, and the model {len(noisy)} × {noisy.shape[1]} latent "
                f"frames. A pipeline makes {frames} latent frames with num_frames={1 + WanVae.stride * (frames - 1)}."
            )
        if self._history and len(self._history[0].latents) != videos:
            raise MemopsError(f"the history is a batch of {len(self._history[0].latents)}, and the aim of {videos}")
        return self._aim

    def _recall(self, aim: _Aim) -> None:
        """Bring `tokens` up to date."""
        model, generator = self._model, seeds.generator(aim.seed, "read")
        if torch.is_grad_enabled():
            self._drop_reused()  # the weights are about to change
            history = Frames.cat(self._history)
            state = model.write(None, history)
            self.tokens = model.recall(state, aim.cameras, generator)
            self.losses = model.memory_losses(state, history)
        elif not self._tokens_are_current:
            for frames in self._history[self._parts_written :]:
                self._state = model.write(self._state, frames)
                self._parts_written += 1
            self.tokens = model.recall(self._state, aim.cameras, generator)
            self._tokens_are_current = True

    def save(self, path: str | Path) -> None:
        """Write the added weights, and the settings that they depend on, to one safetensors file."""
        write_tensors(Path(path), self.state_dict(), {"format": FORMAT, "attached": unstructure(self._model.config)})

    def load(self, path: str | Path) -> None:
        """Take the weights that `save` wrote from an attachment with the same settings."""
        weights, notes = read_tensors(Path(path))
        if not isinstance(notes, dict) or "attached" not in notes:
            raise MemopsError(f"{path}: was not written by an attached memory's save")
        check_format(notes, FORMAT, Path(path))
        saved = structure(notes["attached"], ModelConfig, str(path))
        if changed := differences(_meaning(saved), _meaning(self._model.config)):
            raise MemopsError(f"{path}: was saved with other settings ({'; '.join(changed)}). Attach with those.")
        load_strictly(self, weights, path)
        self._drop_reused()


def _meaning(config: ModelConfig) -> dict[str, Any]:
    """What added weights depend on. A setting that is newer than a file takes its default."""
    memory = configure("operator", config.memory.name, config.memory.config)[1]
    backbone = configure("backbone", config.backbone.name, config.backbone.config)[1]
    return {
        "size": config.size,
        "memory_frames": config.memory_frames,
        "memory": {"name": config.memory.name, **unstructure(memory)},
        "backbone": unstructure(backbone),
    }
