"""One clip's video from a checkpoint, with no scores."""

from pathlib import Path

import attrs
import torch
from torch import Tensor

from memops import MemopsError, WorldModel
from memops.config import unstructure
from memops.registry import create

from ..datasets import layout, visibility
from ..datasets.clip import Clip, fingerprint, first_frames
from ..datasets.folder import one_clip
from ..evaluation import generation
from ..training.cache import DEFAULT_CAPTION
from ..training.cluster import choose_device, inference
from ..training.depth import estimated_depth
from . import rows
from .digests import weights_digest
from .plan import resolved
from .progress import bar
from .provenance import describe
from .request import Request
from .spec import Spec


def _perspective_of(clip_folder: Path) -> str | None:
    above = [folder.name for folder in clip_folder.resolve().parents]
    return next((side for name in above for side in layout.PERSPECTIVES if name == f"{side}_data"), None)


def _as_cached(values: Tensor) -> Tensor:
    """Rounded as the caches round them, so that this video is the one that a full run makes."""
    return values.half().float()


def _depth(model: WorldModel, clip: Clip, spec: Spec, latents: int) -> Tensor:
    chosen, size = first_frames(latents, model.codec.stride), model.codec.latent_shape[1:]
    known = visibility.depth_maps(clip, clip.mark, size) if spec.data.true_depth else None
    if known is not None:
        return known[chosen]
    estimator = create("estimator", spec.depth_estimator.name, spec.depth_estimator.config)
    return estimated_depth(estimator, clip, chosen, size)


def generate(request: Request, clip_folder: Path, out: Path) -> tuple[Path, int]:
    """Returns the video's path, and its number of frames. An interrupted call goes on from its last chunk."""
    found = resolved(attrs.evolve(request, perspective=request.perspective or _perspective_of(clip_folder)))
    spec, checkpoint, seed = found.spec, found.checkpoint, request.seed[0]
    assert checkpoint is not None
    row = rows.parse(checkpoint.config.memory.name, spec, checkpoint.config.memory)
    rows.check_used([row], spec)
    assert row.memory is not None
    clip = one_clip(clip_folder, spec.perspective, spec.data.fov)
    out = out if out.suffix.lower() == ".mp4" else out / "video.mp4"
    if out.resolve() == (clip_folder / "video.mp4").resolve():
        raise MemopsError(f"{out}: is the clip's own video. Use another --out.")

    model, device = checkpoint.load(spec.with_memory(row.memory)), choose_device(spec.run.device)
    codec, count = model.codec, spec.score.frames(len(clip) - clip.mark)
    codec.device = device
    texts = model.backbone.to(device).encode_text([clip.caption or DEFAULT_CAPTION])
    latents = _as_cached(torch.stack(list(codec.encode(clip.pixels(codec.size, 0, clip.mark)))))
    depth = _as_cached(_depth(model, clip, spec, len(latents))) if row.needs_depth else None
    code = [describe("operator", row.memory).key, describe("backbone", spec.model.backbone).key]
    key = fingerprint(clip.digest, unstructure(model.config), weights_digest(checkpoint.folder), code, seed, count)
    partial = out.with_name(f".{out.stem}-{key}.safetensors")
    total = len(generation.chunks(clip.mark, count, codec.stride, model.config.chunk))
    with inference(model, device, spec.train.bfloat16, spec.run.compile), bar("generating", total) as progress:
        made = generation.generate(
            model,
            clip,
            generation.context_frames(clip, latents, codec.stride, depth),
            count,
            seed=seed,
            text=_as_cached(texts[0])[None] if texts else None,
            path=partial,
            save_every=spec.train.save_every,
            report=progress,
        )
    generation.write_video(out, generation.decode(codec, latents, made.latents, clip.mark, count), clip, codec)
    partial.unlink()
    return out, count
