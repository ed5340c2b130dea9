"""Turn a checkpoint and one clip into a video."""

from argparse import Namespace
from pathlib import Path

import torch

from memops import MemopsError
from memops.config import unstructure

from ..datasets import layout
from ..datasets.clip import fingerprint
from ..evaluation import generation
from ..experiment import dataset, overrides, request, rows
from ..experiment.models import Checkpoint, starting_model
from ..experiment.progress import bar
from ..experiment.settings import resolve
from ..training.cache import DEFAULT_CAPTION, weights_identity
from ..training.cluster import Cluster, inference


def _perspective(clip: Path) -> str | None:
    above = [folder.name for folder in clip.resolve().parents]
    return next((side for name in above for side in layout.PERSPECTIVES if name == f"{side}_data"), None)


def main(args: Namespace) -> int:
    request.load_plugins(args)
    perspective = args.perspective or _perspective(args.clip)
    checkpoint = Checkpoint.find(args, perspective)
    settings = resolve(checkpoint.preset, overrides.gather(args), checkpoint.config)
    row = rows.parse(checkpoint.config.memory.name, settings, checkpoint.config.memory)
    rows.check_used([row], settings)
    clip = dataset.one_clip(args.clip, perspective or checkpoint.config.perspective or "1st", settings.data)
    out = args.out if args.out.suffix.lower() == ".mp4" else args.out / "video.mp4"
    if out.resolve() == (args.clip / "video.mp4").resolve():
        raise MemopsError(f"{out}: is the clip's own video. Use another --out.")

    assert row.memory
    model, device = starting_model(settings.with_memory(row.memory), args.seed, checkpoint), Cluster().device
    codec, count = model.codec, settings.score.frames(len(clip) - clip.mark)
    codec.device = device
    texts = model.backbone.to(device).encode_text([clip.caption or DEFAULT_CAPTION])
    # Rounded as the caches round them, so that this video is the one that a full run makes.
    context = torch.stack(list(codec.encode(clip.pixels(codec.size, 0, clip.mark)))).half().float()
    key = fingerprint(
        clip.digest, unstructure(model.config), weights_identity(str(checkpoint.folder)), args.seed, count
    )
    partial = out.with_name(f".{out.stem}-{key}.safetensors")
    total = len(generation.chunks(clip.mark, count, codec.stride, model.config.chunk))
    with inference(model, device, settings.train.bfloat16, settings.run.compile), bar("generating", total) as report:
        latents, _ = generation.generate(
            model,
            clip,
            context,
            count,
            seed=args.seed,
            text=texts[0].half().float()[None] if texts else None,
            path=partial,
            save_every=settings.train.save_every,
            report=report,
        )
    generation.write_video(out, generation.decode(codec, context, latents, clip.mark, count), clip, codec)
    partial.unlink()
    print(f"{out}: {count} frames")
    return 0
