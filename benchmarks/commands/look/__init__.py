"""A look inside any memory or cache policy: what each generated frame attended to."""

from pathlib import Path
from typing import Any

import attrs
import torch

from memops import MemopsError

from ...datasets import visibility
from ...datasets.base import MEMORY_TEST
from ...datasets.clip import Clip
from ...planning import splits
from ...planning.plan import load_plugins, resolved
from ...planning.request import Request
from .. import players
from . import figure, heads
from .attention import Attended, attended

_ROWS = 4
"""How many chunks the figure shows, evenly spaced."""


@attrs.frozen(eq=False)
class Look:
    """`chunks` has what every generated chunk attended to, and `picture` shows a few of them.

    Each chunk has `weights` [frames, tokens], and each token's `sources` and `positions`.
    """

    chunks: list[Attended] = attrs.field(repr=False)
    picture: Path

    @property
    def check(self) -> float:
        """How many times as much the output changes without the most attended tokens as without the least."""
        most = sum(chunk.change_without_most for chunk in self.chunks)
        return most / max(sum(chunk.change_without_least for chunk in self.chunks), torch.finfo().tiny)


def _clip(request: Request, number: int, player: players.Player) -> Clip:
    size = {"model.size": list(player.model.codec.size)}
    found = resolved(attrs.evolve(request, settings={**request.settings, **size}))
    clips = splits.read_split(found.dataset, MEMORY_TEST, found.spec)
    if not found.dataset.has_truth:
        raise MemopsError("look shows the true frames too, and this data set has none. Use another --data.")
    if not 0 <= number < len(clips):
        raise MemopsError(f"there is no test clip {number}. They are numbered from 0 to {len(clips) - 1}.")
    return clips[number]


@torch.no_grad()
def look(checkpoint: str | Path, *, out: str | Path, policy: Any = None, clip: int = 0, **options: Any) -> Look:
    """Roll a test `clip` out, and draw in `out`, a PNG, PDF or SVG, where its frames took their content from.

    The `options` are `data`, `perspective`, `horizon`, `set`, `settings`, `config` and `plugin`, as `run` has them.

    A backbone of your own must define `self_attention_layers`. For a memory with the `geometry` loss, the head's and
    the teacher's features are coloured by their three main directions. Their cosine stands beside that of the context's
    mean features, which a head could reach with no geometry at all.
    """
    out = Path(out).expanduser()
    if out.suffix.lower() not in figure.FORMATS:
        raise MemopsError(f"{out}: must end in one of {', '.join(figure.FORMATS)}")
    request = Request.of(options)
    load_plugins(request)
    player = players.load(checkpoint, policy)
    chosen, codec = _clip(request, clip, player), player.model.codec
    end = min(len(chosen), chosen.mark + (request.horizon or len(chosen)))

    truth = chosen.with_latents(torch.stack(list(codec.encode(chosen.pixels(codec.size, 0, end)))), 0, stride=1)
    context = truth.take(slice(chosen.mark))
    if player.needs_depth:
        depth = visibility.depth_maps(chosen, chosen.mark, codec.latent_shape[1:])
        if depth is None:
            raise MemopsError(f"{player.name} needs depth, and the clip '{chosen.name}' has none")
        context = attrs.evolve(context, depth=depth[None])
    player.start(context)
    geometry = heads.Geometry.of(player, chosen, context)

    chunks, predictions = [], []
    for start in range(chosen.mark, end, player.chunk):
        chunks.append(attended(player, truth.take(slice(start, start + player.chunk)), start))
        predictions.append(geometry and geometry.predict(start))
    shown = torch.linspace(0, len(chunks) - 1, min(_ROWS, len(chunks))).round().long().tolist()
    found = Look(chunks, out)
    history = torch.cat([context.latents[0], *(chunk.latents for chunk in chunks)])
    scene = figure.Scene(player.name, chosen, list(codec.decode(history)), player.grid, found.check)
    figure.draw(out, scene, [(chunks[number], predictions[number]) for number in shown])
    return found
