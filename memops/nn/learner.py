"""One training step as one `forward`, so that DDP's and FSDP's hooks see all of it."""

from collections.abc import Mapping
from typing import Any, Literal

import attrs
import torch
from torch import Tensor, nn

from ..errors import MemopsError
from ..interfaces import Chunk, Evidence, Objective
from ..model import WorldModel
from ..values import Cameras, Frames, Tokens
from .transfer import upload, upload_together

FLOW = "flow"


@attrs.frozen(eq=False)
class Batch:
    """Training samples, with every random draw already made.

    `level` [B] in [0, 1] gives the noise level, through the sampler's shift. `probe` is the camera of one history
    frame. `features` has the teacher's view of that frame under "history", and of the targets under "target".
    """

    history: Frames
    target: Frames
    noise: Tensor
    level: Tensor
    probe: Cameras
    features: Mapping[str, Tensor]
    text: Tensor | None
    read_seed: int
    own_noise: Tensor | None = None
    """Noise [B, n, C, H, W], from which the model generates the history's newest n frames in place of the true ones."""
    loss: Literal["velocity", "clean"] = "velocity"
    """Whose squared error is the flow loss."""


class Learner(nn.Module):
    """A world model with its training-only objectives (Eq. 19-20)."""

    def __init__(self, model: WorldModel, objectives: Mapping[str, Objective]) -> None:
        super().__init__()
        if FLOW in objectives:
            raise MemopsError(f"an objective cannot be named '{FLOW}', which is the backbone's loss")
        self.model, self.objectives = model, nn.ModuleDict(objectives)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Give the losses to add up, by name: the flow loss, each objective's, and the memory's own."""
        batch = self._uploaded(self._in_metres(batch))
        model, target = self.model, batch.target
        generator = torch.Generator().manual_seed(batch.read_seed)
        state, history = self._remember(batch, generator)
        tokens, prepared = self._prepare(state, history, target, batch.text, generator)

        taps: list[Tensor] = []
        tapped = any(objective.frames == "target" for objective in self.objectives.values())
        losses = {FLOW: self._flow_loss(prepared, batch, taps if tapped else None)}
        for name, objective in self.objectives.items():
            frames = str(objective.frames)
            if objective.needs_teacher and frames not in batch.features:
                raise MemopsError(f"the objective '{name}' needs a teacher's features of the {frames} frames")
            evidence = Evidence(
                memory=tokens,
                origin=history.cameras.take([-1]),
                cameras=batch.probe if frames == "history" else target.cameras,
                features=batch.features[frames] if objective.needs_teacher else None,
                activations=taps,
            )
            losses[name] = _scalar(objective(evidence), f"the objective '{name}'")

        for name, loss in model.memory_losses(state, history).items():
            if name in losses:
                raise MemopsError(f"the memory's loss '{name}' has the name of another loss. Rename it.")
            losses[name] = loss
        return losses

    def _uploaded(self, batch: Batch) -> Batch:
        """Move all that the step is sure to need on the device, in one copy.

        The history stays on the host, where a memory chooses the few frames that it will embed.
        """
        text = [] if batch.text is None else [batch.text]
        tensors = [batch.target.latents, batch.noise, batch.level, *batch.features.values(), *text]
        latents, noise, level, *rest = upload_together(tensors, self.model.device)
        return attrs.evolve(
            batch,
            target=attrs.evolve(batch.target, latents=latents),
            noise=noise,
            level=level,
            features=dict(zip(batch.features, rest)),
            text=rest[-1] if text else None,
        )

    def _in_metres(self, batch: Batch) -> Batch:
        """Scale each sample's poses and depths as a rollout would."""
        ruler = self.model.ruler().after(batch.history.cameras, batch.history.depth).after(batch.target.cameras)
        history, target = ruler.frames(batch.history), ruler.frames(batch.target)
        return attrs.evolve(batch, history=history, target=target, probe=ruler.cameras(batch.probe))

    def _remember(self, batch: Batch, generator: torch.Generator) -> tuple[Any, Frames]:
        """Write the history, and return the memory's state with the frames that wrote it.

        As in a rollout, true frames are written at once, and then each chunk that the model generates.
        """
        model, whole_history = self.model, batch.history
        if batch.own_noise is None:
            return model.write(None, whole_history), whole_history
        true_frames = len(whole_history) - batch.own_noise.shape[1]
        if true_frames < 1:
            raise MemopsError(f"own_noise must leave at least one of the history's {len(whole_history)} frames true")
        history = whole_history.take(slice(true_frames))
        # What the model generates joins it there, and need not be waited for.
        history = attrs.evolve(history, latents=upload(history.latents, model.device))
        state = model.write(None, history)
        for noise in upload(batch.own_noise, model.device).split(len(batch.target), 1):
            replaced = whole_history.take(slice(len(history), len(history) + noise.shape[1]))
            with torch.no_grad():
                _, prepared = self._prepare(state, history, replaced, batch.text, generator)
                latents = self._guess(prepared, noise)
            # Autocast would reuse the weights that it cast just now, which carry no gradient.
            torch.clear_autocast_cache()
            frames = Frames(latents, replaced.cameras, replaced.actions, torch.zeros_like(replaced.observed))
            state = model.write(state, frames)
            history = Frames.cat([history, frames])
        return state, history

    def _prepare(
        self, state: Any, history: Frames, target: Frames, text: Tensor | None, generator: torch.Generator
    ) -> tuple[Tokens, Any]:
        """Read the memory's tokens, and prepare the backbone, for the cameras and actions of `target`."""
        tokens = self.model.recall(state, target.cameras, generator)
        chunk = Chunk(
            cameras=target.cameras,
            actions=target.actions,
            first=history.cameras.take([0]),
            newest=history.cameras.take([-1]),
            start=self.model.config.memory_frames,
        )
        return tokens, self.model.backbone.prepare(tokens, text, chunk)

    def _guess(self, prepared: Any, noise: Tensor) -> Tensor:
        """Generate latents in one sampling step."""
        model = self.model
        sampler = attrs.evolve(model.config.sampler, steps=1)
        return sampler.sample(lambda z, time: model.backbone.denoise(prepared, z, time), noise)

    def _flow_loss(self, prepared: Any, batch: Batch, taps: list[Tensor] | None) -> Tensor:
        model, sampler = self.model, self.model.config.sampler
        clean, noise = batch.target.latents, batch.noise
        sigma = sampler.sigma(batch.level)
        per_sample = sigma.view(-1, 1, 1, 1, 1)
        noisy = torch.lerp(clean, noise, per_sample)
        velocity = model.backbone.denoise(prepared, noisy, sampler.timestep(sigma), taps)
        error = velocity.float() - (noise - clean)
        if batch.loss == "clean":  # clean = noisy - σ · velocity
            error = per_sample * error
        return error.square().mean()


def _scalar(loss: object, what: str) -> Tensor:
    if not isinstance(loss, Tensor):
        raise MemopsError(f"{what} must be a scalar tensor, not {type(loss).__name__}")
    if loss.ndim:
        raise MemopsError(f"{what} must be a scalar, not of shape {list(loss.shape)}. Take its mean.")
    return loss
