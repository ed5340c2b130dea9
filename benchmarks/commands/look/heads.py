"""What a memory's geometry head says that a camera of the history saw, beside what its teacher says."""

from pathlib import Path
from tempfile import TemporaryDirectory

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memops import Cameras, Evidence, Frames, Objective, create_objective, create_teacher
from memops.files.storage import load_strictly

from ...datasets.clip import Clip
from ...support.messages import log
from ...training.cache import Cache
from ...training.checkpoint import Heads
from ..players import Player


@attrs.frozen(eq=False)
class Prediction:
    """The head's and the teacher's features of a context `frame`, as colours [h, w, 3] in [0, 1].

    `cosine` is their mean similarity, and `cosine_of_mean` that of a head which always says the context's average.
    """

    frame: int
    predicted: Tensor
    taught: Tensor
    cosine: float
    cosine_of_mean: float


@attrs.frozen(eq=False)
class Geometry:
    """`features` [T, h, w, c] are the teacher's of the context, at unit length. `cameras` are the clip's, in metres."""

    player: Player
    head: Objective
    features: Tensor
    cameras: Cameras

    @classmethod
    def of(cls, player: Player, clip: Clip, context: Frames) -> "Geometry | None":
        """Load the first head that is saved beside the player's checkpoint, if its teacher can see this clip."""
        if (saved := Heads.load(player.folder)) is None:
            return None
        model = player.model
        teacher = create_teacher(saved.teacher.name, size=model.codec.size, **saved.teacher.config)
        if teacher.needs_depth and clip.footage.depth() is None:
            log.info(f"note: the geometry head is left out, since its teacher, {saved.teacher.name}, needs depth")
            return None
        sizes = {"width": model.backbone.width, "grid": teacher.grid, "channels": teacher.width}
        heads = {choice.name: create_objective(choice.name, **sizes, **choice.config) for choice in saved.choices}
        load_strictly(nn.ModuleDict(heads), saved.weights, player.folder)
        with TemporaryDirectory() as scratch:  # through a cache, so that the teacher is shown what training shows it
            cache = Cache(Path(scratch), model.codec, lambda role: role, model.config.pace)
            features = cache.features(clip, teacher)[: clip.mark]
        cameras = model.ruler().after(context.cameras, context.depth).cameras(clip.cameras)
        return cls(player, next(iter(heads.values())).eval(), F.normalize(features, dim=-1), cameras)

    def predict(self, start: int) -> Prediction:
        """After the chunk at `start`, ask about the context frame that faces most nearly its way."""
        forward = self.cameras.rotations[0, :, :, 2]
        frame = int((forward[: len(self.features)] @ forward[start]).argmax())
        asked = Evidence(self.player.rollout.tokens, self.cameras.take([start - 1]), self.cameras.take([frame]), None)
        predicted, taught = F.normalize(self.head.predict(asked)[0, 0], dim=-1), self.features[frame]
        average = F.normalize(self.features.mean(0), dim=-1)
        cosines = [float((guess * taught).sum(-1).mean()) for guess in (predicted, average)]
        return Prediction(frame, self._coloured(predicted), self._coloured(taught), *cosines)

    def _coloured(self, features: Tensor) -> Tensor:
        """Show features by the three directions in which the teacher's vary most."""
        known = self.features.flatten(0, 2)
        centre = known.mean(0)
        axes = torch.linalg.svd(known - centre, full_matrices=False).Vh[:3].T
        reach = ((known - centre) @ axes).abs().amax(0)
        return ((features - centre) @ axes / reach / 2 + 0.5).clamp(0, 1)
