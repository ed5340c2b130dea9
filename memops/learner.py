"""One training step as one `forward`, so that DDP's and FSDP's hooks see all of it."""

from collections.abc import Mapping

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .interfaces import Chunk, Evidence, Objective
from .model import WorldModel
from .values import Cameras, Frames


@attrs.frozen(eq=False)
class Batch:
    """Training samples, with every random draw already made.

    `level` [B] is uniform in [0, 1]. `probe` is the camera of one history frame. `features` has the
    teacher's view of that frame under "history", and of the targets under "target".
    """

    history: Frames
    target: Frames
    noise: Tensor
    level: Tensor
    probe: Cameras
    features: Mapping[str, Tensor]
    text: Tensor | None
    read_seed: int


class Learner(nn.Module):
    """A world model with its training-only objectives (Eq. 19-20)."""

    def __init__(self, model: WorldModel, objectives: Mapping[str, Objective]) -> None:
        super().__init__()
        self.model, self.objectives = model, nn.ModuleDict(objectives)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The losses to add up, by name."""
        model, history, target = self.model, batch.history, batch.target
        backbone, sampler = model.backbone, model.config.sampler
        state = model.memory.write(None, history, backbone)
        tokens = model.recall(state, target.cameras, torch.Generator().manual_seed(batch.read_seed))
        first, newest = history.cameras.take([0]), history.cameras.take([-1])
        chunk = Chunk(target.cameras, target.actions, first, newest, model.config.memory_frames)

        clean, noise, sigma = (x.to(model.device) for x in (target.latents, batch.noise, sampler.sigma(batch.level)))
        taps: list[Tensor] = []
        velocity = backbone.denoise(
            backbone.prepare(tokens, batch.text, chunk),
            torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1, 1)),
            sampler.timestep(sigma),
            taps if "target" in batch.features else None,
        )
        losses = {"flow": F.mse_loss(velocity.float(), noise - clean)}
        for name, objective in self.objectives.items():
            frames = str(objective.frames)
            cameras = batch.probe if frames == "history" else target.cameras
            losses[name] = objective(Evidence(tokens, newest, cameras, batch.features[frames], taps))
        return losses
