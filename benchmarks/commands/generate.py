"""A video from a checkpoint, with no scores: along a clip's own path, or along any other."""

from contextlib import suppress
from itertools import chain
from pathlib import Path

import attrs
import torch
from torch import Tensor

from memops import Cameras, MemopsError, WorldModel
from memops.config import unstructure
from memops.files.storage import DRAFTS, remove_abandoned, write_text
from memops.registry import create

from ..datasets import layout, video, visibility
from ..datasets.clip import Clip, first_frames
from ..datasets.habits import Habits
from ..evaluation import generation
from ..planning import rows, workspace
from ..planning.plan import resolved
from ..planning.request import Request
from ..planning.spec import Spec
from ..provenance.fingerprints import fingerprint
from ..provenance.parts import describe, describe_code
from ..provenance.weights import weights_digest
from ..report import charts
from ..support.messages import log
from ..support.progress import bar
from ..training.acceleration import inference
from ..training.cache import DEFAULT_CAPTION
from ..training.checkpoint import Checkpoint
from ..training.depth import estimated_depth
from ..training.processes import choose_device
from .camera_path import Journey, as_clip, unit_of

_ARROWS = 9


@attrs.frozen(eq=False)
class Generation:
    """A generated video, with any camera for each of its frames. `picture` shows a path that was asked for.

    After a dry run, the video is not written.
    """

    video: Path
    cameras: Cameras | None = attrs.field(repr=False)
    picture: Path | None = None

    def frames(self) -> Tensor:
        """uint8 [F, H, W, 3]"""
        return torch.stack(list(video.read(self.video)))


def _perspective_of(clip_folder: Path | None) -> str | None:
    above = [folder.name for folder in clip_folder.resolve().parents] if clip_folder else []
    return next((side for name in above for side in layout.PERSPECTIVES if name == f"{side}_data"), None)


def _as_cached(values: Tensor) -> Tensor:
    """Rounded as the caches round them, so that this video is the one that a full run makes."""
    return values.half().float()


def _depth(model: WorldModel, clip: Clip, spec: Spec, latents: int) -> Tensor:
    chosen, size = first_frames(latents, model.codec.stride), model.codec.latent_shape[1:]
    known = visibility.depth_maps(clip, clip.mark, size) if spec.data.true_depth else None
    if known is not None:
        if not known.any():
            log.warning("this memory needs depth, and one image has none. Start from a --clip to give it some.")
        return known[chosen]
    estimator = create("estimator", spec.depth_estimator.name, spec.depth_estimator.config)
    return estimated_depth(estimator, clip, chosen, size)


def _draw_path(clip: Clip, count: int, out: Path) -> Path:
    picture = out.with_name(f"{out.stem}-path.svg")
    points = clip.ground_path()[: clip.mark + count].tolist()
    with_arrows = torch.linspace(clip.mark - 1, len(points) - 1, _ARROWS).round().long().unique().tolist()
    write_text(picture, charts.path_map(out.stem, points, clip.mark, with_arrows))
    return picture


def _write_video(
    out: Path, clip: Clip, *, first: int, checkpoint: Checkpoint, spec: Spec, seed: int, unit: float | None
) -> None:
    """Write the clip's frames from `first` on: any before its mark as they are, and the rest generated."""
    count = spec.score.frames(len(clip) - clip.mark)
    row = rows.parse(checkpoint.config.memory.name, spec, checkpoint.config.memory)
    rows.check_used([row], spec)
    assert row.memory is not None
    model, device = checkpoint.load(spec.with_memory(row.memory)), choose_device(spec.run.device)
    codec = model.codec
    codec.device = device
    texts = model.backbone.to(device).encode_text([clip.caption or DEFAULT_CAPTION])
    latents = _as_cached(torch.stack(list(codec.encode(clip.pixels(codec.size, 0, clip.mark)))))
    depth = _as_cached(_depth(model, clip, spec, len(latents))) if row.needs_depth else None
    parts = [describe("operator", row.memory), describe("backbone", spec.model.backbone)]
    code = [part.key for part in (*parts, describe_code("generate", generation.generate))]
    weights = weights_digest(checkpoint.folder)
    key = fingerprint(clip.digest, unstructure(model.config), weights, code, seed, count, unit)
    partial = out.with_name(f".{out.stem}-{key}.safetensors")
    total = len(generation.chunks(clip.mark, count, codec.stride, model.config.chunk))
    context = generation.context_frames(clip, latents, codec.stride, depth)
    order = generation.Order(clip, context, count, _as_cached(texts[0])[None] if texts else None, partial, unit=unit)
    with inference(model, device, spec.train.bfloat16, spec.run.compile), bar("generating", total) as progress:
        (made,) = generation.generate(model, [order], seed=seed, save_every=spec.train.save_every, report=progress)
    opening = clip.pixels(codec.size, first, clip.mark) if first < clip.mark else ()
    frames = chain(opening, generation.decode(codec, latents, made.latents, clip.mark, count))
    generation.write_video(out, frames, clip, codec)
    partial.unlink()


def generate(request: Request, journey: Journey, out: Path) -> Generation:
    """An interrupted call goes on from its last chunk."""
    if len(request.seed) != 1:
        raise MemopsError("generate takes one seed")
    clip_folder = journey.clip_folder
    found = resolved(attrs.evolve(request, perspective=request.perspective or _perspective_of(clip_folder)))
    spec, checkpoint, seed = found.spec, found.checkpoint, request.seed[0]
    if checkpoint is None and not journey.dry_run:
        raise MemopsError("generate needs a --checkpoint. To see the path alone, add --dry-run.")
    habits = Habits.of(checkpoint.folder) if checkpoint else Habits()
    clip = as_clip(journey, spec, habits)
    out = out if out.suffix.lower() == ".mp4" else out / "video.mp4"
    if clip_folder and out.resolve() == (clip_folder / "video.mp4").resolve():
        raise MemopsError(f"{out}: is the clip's own video. Use another --out.")

    count = spec.score.frames(len(clip) - clip.mark)
    picture = _draw_path(clip, count, out) if journey.has_own_path or journey.dry_run else None
    # A clip's own path gives a prediction, which starts at the mark. Any other opens with the frame that it leaves.
    first = clip.mark - 1 if journey.has_own_path else clip.mark
    planned = Generation(out, clip.cameras.take(slice(first, clip.mark + count)), picture)
    if checkpoint is None or journey.dry_run:
        return planned

    lock = out.with_name(f".{out.name}.lock")
    with workspace.holding(lock, out):
        remove_abandoned(out.parent.glob(DRAFTS))
        unit = unit_of(clip, journey, spec, habits)
        _write_video(out, clip, first=first, checkpoint=checkpoint, spec=spec, seed=seed, unit=unit)
    with suppress(OSError):  # Windows keeps a file that another run has opened
        lock.unlink()
    return planned
