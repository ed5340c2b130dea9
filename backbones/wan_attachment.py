"""A memory attached to a user's own `WanTransformer3DModel`. `memops.attach` makes one."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from typing_extensions import Self

from memops import Cameras, Chunk, Frames, MemopsError, Tokens, WorldModel, seeds
from memops.config import Choice, differences, structure, unstructure
from memops.files.storage import check_format, load_strictly, read_tensors, write_tensors
from memops.guards.calls import check_target
from memops.guards.checks import check_actions
from memops.interfaces import Size
from memops.model import ModelConfig
from memops.registry import configure

from . import wan_hooks
from .wan import Layout
from .wan_stock import BorrowedWan, check_plain
from .wan_vae import WanVae, WanVaeConfig

FORMAT = 1
_NAME_IN_MODEL = "memops"
_ACTION_AXES = 4
_NOT_FOR_ADDED_WEIGHTS = ("add_adapter", "load_lora_adapter", "enable_layerwise_casting", "enable_group_offload")
"""The transformer's methods that would freeze, adapt, round or offload them."""
_calls = itertools.count(1)


@attrs.frozen(eq=False)
class _Aim:
    cameras: Cameras
    actions: Tensor
    seed: int


class Attachment(nn.Module):
    """What was added to a transformer: the `memory`, and the `layers` that read cameras and actions.

    It is a submodule of the transformer, so it moves, trains and is synchronised with it. `observe` a history and
    `aim` at the targets; then call the transformer, or its pipeline, as before.

    `tokens` is what the memory gave in the latest call, and `losses` has its own losses, to add to yours.
    `parameters()` gives the added weights alone. With two transformers, `memory` and `layers` are lists of two.
    """

    def __init__(
        self,
        transformer: Any,
        memory: str,
        *,
        size: Size,
        memory_frames: int,
        pace: float | None,
        backbone_settings: Mapping[str, Any],
        memory_settings: Mapping[str, Any],
    ) -> None:
        super().__init__()
        if hasattr(transformer, _NAME_IN_MODEL):
            raise MemopsError(f"this model already has a memory. Call its {_NAME_IN_MODEL}.detach() first.")
        check_plain(transformer)
        replaced = wan_hooks.innermost_forward(transformer, leftover_of=Attachment)
        config = ModelConfig(
            backbone=Choice("wan"),
            codec=Choice("wan"),
            memory=Choice(memory, dict(memory_settings)),
            size=(size[0], size[1]),
            memory_frames=memory_frames,
            pace=pace,
        )
        codec = WanVae(WanVaeConfig(), size=config.size)  # it gives the latents' shape, and is never loaded
        backbone = BorrowedWan.of(transformer, backbone_settings, codec.latent_shape)
        with wan_hooks.root_weights(transformer):
            backbone.to(wan_hooks.execution_device(transformer))
            model = WorldModel(config, codec, backbone)
            self.memory, self.layers = model.memory.to(backbone.device), backbone.new_layers()
            self.train(transformer.training)
            self.memory.setup(backbone)
        self._model: WorldModel
        self._backbone: BorrowedWan
        vars(self).update(_model=model, _backbone=backbone)  # not as submodules, which would be saved twice
        for block in self.memory.repeated_blocks():
            block.forward = functools.partial(backbone.recomputed_when_asked, block.forward)
        self.forget()
        self.called_at = 0
        """The number of its latest call, among those of all attachments."""

        # Last, so that a failure above leaves the model untouched.
        self._had_own_forward = "forward" in vars(transformer)
        transformer.add_module(_NAME_IN_MODEL, self)
        wan_hooks.replace_forward(transformer, replaced, self._denoise)
        for name in _NOT_FOR_ADDED_WEIGHTS:
            setattr(transformer, name, functools.partial(self._call_without_us, name))

    def detach(self) -> None:
        """Take out all that was added. The model's own weights stay as they are, trained or not."""
        transformer = self._backbone.transformer
        if not self._is_attached():
            return
        wan_hooks.reclaim(self)
        for name in (_NAME_IN_MODEL, *_NOT_FOR_ADDED_WEIGHTS):
            delattr(transformer, name)
        # Under a wrapper of an unknown kind, ours stays in place, and passes every call through.
        stock = wan_hooks.stock_forward(transformer)
        wan_hooks.replace_forward(transformer, self._denoise, stock)
        if transformer.forward == stock and not self._had_own_forward:
            del transformer.forward

    def _is_attached(self) -> bool:
        return getattr(self._backbone.transformer, _NAME_IN_MODEL, None) is self

    def _call_without_us(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the transformer while the added weights are not among its own."""
        transformer = self._backbone.transformer
        wan_hooks.reclaim(self)
        delattr(transformer, _NAME_IN_MODEL)
        try:
            return getattr(type(transformer), method)(transformer, *args, **kwargs)
        finally:
            transformer.add_module(_NAME_IN_MODEL, self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the transformer's `to` onto any device, but never into a narrower type."""

        def without_rounding(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return tensor.to(changed.device) if changed.dtype.itemsize < tensor.dtype.itemsize else changed

        return super()._apply(without_rounding, recurse)

    def forget(self) -> None:
        """Drop the history and the aim. The model then computes what it would with nothing attached."""
        self._history: list[Frames] = []
        self._aim: _Aim | None = None
        self.tokens: Tokens | None = None
        """What the memory gave in the latest call, for an objective's `Evidence`."""
        self.losses: dict[str, Tensor] = {}
        """The memory's own training losses in the latest call with gradients, by name."""
        self._drop_ruler()

    def _drop_ruler(self) -> None:
        self._ruler, self._parts_measured = self._model.ruler(), 0
        self._drop_reused()

    def _drop_reused(self) -> None:
        """Without gradients, each frame is written once and each aim read once, however many steps follow."""
        self._state: Any = None
        self._parts_written = 0
        self._tokens_are_current = False
        self._layouts: dict[int, Layout] = {}
        self._stamp: object = None
        self._fingerprint: Tensor | None = None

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

        Without gradients, the memory is read once for each aim. Aim again after swapping other weights in, as EMA does:
        the history is then written anew.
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

        transformer = self._backbone.transformer
        if not self._is_attached() or (self._aim is None and not self._history):
            inputs = (hidden_states, timestep, encoder_hidden_states, encoder_hidden_states_image)
            return type(transformer).forward(
                transformer, *inputs, return_dict=return_dict, attention_kwargs=attention_kwargs
            )

        lora_scale = (attention_kwargs or {}).get("scale", 1.0)
        sample = self._velocity(hidden_states, timestep, encoder_hidden_states, lora_scale)
        return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)

    @torch.compiler.disable  # choosing frames cannot be traced. Blocks that were compiled one by one stay so.
    def _velocity(self, hidden_states: Tensor, timestep: Tensor, text: Tensor, lora_scale: float) -> Tensor:
        """Denoise diffusers' latents [B, C, L, H, W] with the memory."""
        transformer = self._backbone.transformer
        noisy = hidden_states.transpose(1, 2)
        aim = self._aim_for(noisy, timestep)
        self.called_at = next(_calls)
        wan_hooks.reclaim(self)
        if self._backbone.device != transformer.scale_shift_table.device:  # an offloaded model was never moved
            self.to(transformer.scale_shift_table.device)
            self._drop_reused()
        with self._backbone.running(lora_scale):
            aim = self._in_metres(aim)
            self._recall(aim)
            prepared = self._prepare(aim, text, copies=len(noisy) // len(aim.actions))
            velocity = self._backbone.denoise(prepared, noisy, timestep.expand(len(noisy)))
        return velocity.transpose(1, 2).contiguous()

    def _in_metres(self, aim: _Aim) -> _Aim:
        """Show the ruler what it has not seen, and convert the aim. A history's unit is held once it is known."""
        if not self._history:
            return attrs.evolve(aim, cameras=self._ruler.after(aim.cameras).cameras(aim.cameras))
        if unseen := self._history[self._parts_measured :]:
            frames = Frames.cat(unseen)
            self._ruler, self._parts_measured = self._ruler.after(frames.cameras, frames.depth), len(self._history)
        if not self._tokens_are_current:
            self._ruler = self._ruler.after(aim.cameras)
        return attrs.evolve(aim, cameras=self._ruler.cameras(aim.cameras))

    def _prepare(self, aim: _Aim, text: Tensor, copies: int) -> Any:
        """Prepare the backbone for `copies` videos of each aim, in turn, as `num_videos_per_prompt` orders them."""

        def repeated(tensor: Any) -> Any:
            return tensor if tensor is None or copies == 1 else tensor.repeat_interleave(copies, 0)

        chunk = Chunk(aim.cameras, repeated(aim.actions), start=self._model.config.memory_frames)
        if copies not in self._layouts:
            if self._history:
                first, newest = self._history[0].cameras.take([0]), self._history[-1].cameras.take([-1])
                chunk = attrs.evolve(chunk, first=self._ruler.cameras(first), newest=self._ruler.cameras(newest))
            one = self._backbone.lay_out(self.tokens, chunk)
            self._layouts[copies] = Layout(
                repeated(one.places), one.start, repeated(one.cameras), repeated(one.projections)
            )
        tokens = self.tokens and Tokens(repeated(self.tokens.values), repeated(self.tokens.positions))
        return self._backbone.prepare(tokens, text, chunk, self._layouts[copies])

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
        if noisy.shape[1] != frames:
            raise MemopsError(
                f"aim was given {frames} cameras, and the model {noisy.shape[1]} latent frames. "
                f"A pipeline makes {frames} latent frames with num_frames={1 + WanVae.stride * (frames - 1)}."
            )
        if len(noisy) % videos:
            raise MemopsError(
                f"aim was given a batch of {videos} paths, and the model {len(noisy)} videos. "
                "Give one path, or one for each prompt."
            )
        if self._history and len(self._history[0].latents) != videos:
            raise MemopsError(f"the history is a batch of {len(self._history[0].latents)}, and the aim of {videos}")
        return self._aim

    def _recall(self, aim: _Aim) -> None:
        """Bring `tokens` up to date."""
        model, generator = self._model, seeds.generator(aim.seed, "read")
        if torch.is_grad_enabled():
            self._drop_reused()  # the weights are about to change
            if self._history:
                history = self._ruler.frames(Frames.cat(self._history))
                state = model.write(None, history)
                self.tokens = model.recall(state, aim.cameras, generator)
                self.losses = model.memory_losses(state, history)
            return

        self._drop_what_other_weights_made()
        if not self._tokens_are_current:
            self._layouts.clear()
            for frames in self._history[self._parts_written :]:
                self._state = model.write(self._state, self._ruler.frames(frames))
                self._parts_written += 1
            if self._history:
                self.tokens = model.recall(self._state, aim.cameras, generator)
            self._tokens_are_current = True

    def _drop_what_other_weights_made(self) -> None:
        """Start afresh if the weights of the memory or of the patch embedding have changed since the last call.

        Torch counts most edits, which costs nothing to check. It misses those through `data`, as EMA makes them.
        So the values are compared too, but once an aim, since that waits for the device.
        """
        stamp = (wan_hooks.versions(self.memory), self._backbone.patch_stamp())
        if stamp == self._stamp and self._tokens_are_current:
            return
        ramp = torch.arange(self._model.codec.latent_shape[0], device=self._backbone.device).cos()
        probe = ramp.view(1, 1, -1, 1, 1).expand(-1, -1, -1, *self._model.codec.latent_shape[1:])
        tensors = (*self.memory.parameters(), self._backbone.patches(probe))
        fingerprint = torch.stack([torch.stack([part.float().sum(), part.float().norm()]) for part in tensors])
        if stamp != self._stamp or self._fingerprint is None or not fingerprint.equal(self._fingerprint):
            self._drop_reused()
        self._stamp, self._fingerprint = stamp, fingerprint

    def save(self, path: str | Path) -> None:
        """Write the added weights, and the settings that they depend on, to one safetensors file."""
        save_added(self, [self], Path(path))

    def load(self, path: str | Path) -> None:
        """Take the weights that `save` wrote from an attachment with the same settings, and their `pace`."""
        load_added(self, [self], Path(path))


def _gather_weights(parts: Sequence[Attachment]) -> None:
    for part in parts:
        wan_hooks.reclaim(part)
        wan_hooks.check_not_on_disk(part, part._backbone.transformer)


def save_added(whole: nn.Module, parts: Sequence[Attachment], path: Path) -> None:
    """Write the weights of `whole`, which consists of `parts` with the same settings."""
    _gather_weights(parts)
    write_tensors(path, whole.state_dict(), {"format": FORMAT, "attached": unstructure(parts[0]._model.config)})


def load_added(whole: nn.Module, parts: Sequence[Attachment], path: Path) -> None:
    """Give `whole` the weights that `save_added` wrote, if they were made under its settings."""
    weights, notes = read_tensors(path)
    if not isinstance(notes, dict) or "attached" not in notes:
        raise MemopsError(f"{path}: was not written by an attached memory's save")
    check_format(notes, FORMAT, path)
    saved = structure({"pace": None} | notes["attached"], ModelConfig, str(path))  # older files took poses as metres
    if changed := differences(_meaning(saved), _meaning(parts[0]._model.config)):
        raise MemopsError(f"{path}: was saved with other settings ({'; '.join(changed)}). Attach with those.")
    _gather_weights(parts)
    if isinstance(whole, Attachment) or not all(name.startswith(("memory.", "layers.")) for name in weights):
        load_strictly(whole, weights, path)
    else:  # a file from one transformer serves each
        for part in parts:
            load_strictly(part, weights, path)
    for part in parts:
        part._model.config = attrs.evolve(part._model.config, pace=saved.pace)
        part._drop_ruler()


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
