"""A video of any length from a causal model, under a cache policy. It is decoded and written block by block."""

import bisect
import hashlib
import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from memops import Cameras, MemopsError
from memops.causal.model import CausalModel
from memops.causal.rollout import CausalRollout
from memops.files.storage import DRAFTS, read_tensors, remove_abandoned, write_tensors

from ..datasets import video
from ..datasets.clip import first_frames
from ..planning import workspace
from ..planning.plan import resolved
from ..planning.request import Request
from ..provenance.fingerprints import fingerprint
from ..support.damaged_files import read_or_discard
from ..support.messages import log
from ..support.progress import bar
from . import camera_path, causal_setup
from .camera_path import Journey, as_clip
from .causal_setup import Setup
from .generate import Generation

OPTIONS = ("policy", "frames", "caption_at", "lora")
"""The options of `generate` that only a causal model takes."""
DEFAULT_FRAMES = 81
"""The five seconds that Wan2.1 was trained on."""
_OF_TEXT_MODELS = ("caption", "caption_at", "image", "fps", "frames")
Time = int | str


@attrs.frozen(eq=False, kw_only=True)
class Script:
    """What to generate: `frames` frames at `fps`, after `skipped` ones that the video leaves out."""

    frames: int
    fps: Fraction
    given: Tensor | None = None
    """The latents [T, C, H, W] that it starts from."""
    skipped: int = 0
    cameras: Cameras | None = None
    """One for each frame, the skipped ones included."""
    captions: dict[int, str] = attrs.field(factory=dict)
    """By the first latent of the block that each begins with."""
    starts: range
    """The first latent of each block to generate."""

    @property
    def digest(self) -> str:
        """Leaves out a text model's length, so that a video which was stopped may go on to another."""
        tensors = [self.given, *([] if self.cameras is None else [self.cameras.c2w, self.cameras.intrinsics])]
        hashes = [hashlib.sha256(tensor.numpy().tobytes()).hexdigest() for tensor in tensors if tensor is not None]
        return fingerprint(hashes, self.captions)


def block_starts(model: CausalModel, frames: int, given: int = 0) -> range:
    """List the first latents of the blocks that follow `given` ones, until there are so many `frames`."""
    if isinstance(frames, bool) or not isinstance(frames, int) or frames < 1:
        raise MemopsError(f"frames must be a whole number from 1, not {frames!r}")
    return range(given, 1 + math.ceil((frames - 1) / model.codec.stride), model.config.block)


def _frame_of(time: Time, fps: Fraction) -> int:
    """Read a frame's number, or seconds such as "2.5s"."""
    text = str(time).strip().lower()
    try:
        frame = round(Fraction(text.removesuffix("s").strip()) * fps) if text.endswith("s") else int(text)
    except (ValueError, ZeroDivisionError):
        frame = -1
    if frame < 0:
        raise MemopsError(f"a caption's time is a frame such as 80, or seconds such as 5s, not {time!r}")
    return frame


def _schedule(captions: Sequence[tuple[Time, str]], starts: range, model: CausalModel, fps: Fraction) -> dict[int, str]:
    """Give each caption the first block that begins at its time, or after it."""
    opening_frames = [max(1 + (start - 1) * model.codec.stride, 0) for start in starts]
    schedule: dict[int, str] = {}
    for time, caption in captions:
        block = bisect.bisect_left(opening_frames, frame := _frame_of(time, fps))
        if frame and block == len(starts):
            raise MemopsError(f"the caption at {time} would never be read: no block begins so late. Add frames.")
        start = starts[block] if frame else 0
        if start in schedule:
            raise MemopsError(f"the caption at {time} falls on the same block as another. Move them apart.")
        schedule[start] = caption
    if 0 not in schedule:
        raise MemopsError('this model makes a video from text. Add --caption "…".')
    return schedule


def _from_text(model: CausalModel, options: Mapping[str, Any]) -> Script:
    if unusable := options.keys() - _OF_TEXT_MODELS:
        raise MemopsError(f"--{min(unusable).replace('_', '-')} is not for a causal model that starts from text")
    config = attrs.evolve(model.config, fps=options.get("fps", model.config.fps))
    fps, frames = Fraction(config.fps).limit_denominator(1001), options.get("frames", DEFAULT_FRAMES)
    given = None
    if "image" in options:
        image = Image.fromarray(camera_path.image_pixels(options["image"]).numpy())
        cropped = torch.from_numpy(np.array(ImageOps.fit(image, config.size[::-1])))
        given = torch.stack(list(model.codec.encode([cropped])))

    starts = block_starts(model, frames, given=0 if given is None else len(given))
    later = options.get("caption_at", ())
    captions = [(0, options["caption"])] if "caption" in options else []
    captions += later.items() if isinstance(later, Mapping) else later
    return Script(frames=frames, fps=fps, given=given, captions=_schedule(captions, starts, model, fps), starts=starts)


def _along_path(model: CausalModel, options: dict[str, Any]) -> Script:
    """Follow keys or poses from an image or a clip, as a `WorldModel` does."""
    most = options.pop("frames", None)
    if unusable := options.keys() - (attrs.fields_dict(Journey).keys() - {"caption", "dry_run"}):
        raise MemopsError(f"--{min(unusable).replace('_', '-')} is not for a causal model that follows cameras")
    journey = Journey(**options)
    clip = as_clip(journey, resolved(Request()).spec)
    given = torch.stack(list(model.codec.encode(clip.pixels(model.config.size, 0, clip.mark))))
    skipped = clip.mark - 1 if journey.has_own_path else clip.mark
    if most is not None and most > len(clip) - skipped:
        raise MemopsError(f"the path has {len(clip) - skipped} frames, and not {most}")
    frames = most or len(clip) - skipped
    starts = block_starts(model, skipped + frames, len(given))
    cameras = clip.cameras.take(slice(skipped + frames))
    return Script(frames=frames, fps=clip.fps, given=given, skipped=skipped, cameras=cameras, starts=starts)


class _Blocks:
    """Generates a script's latents. Each block is kept in `folder`, and one that is already there is replayed."""

    def __init__(self, setup: Setup, rollout: CausalRollout, script: Script, folder: Path) -> None:
        self.setup, self.rollout, self.script, self.folder = setup, rollout, script, folder
        captions = list(dict.fromkeys(script.captions.values()))
        if captions:
            log.info(f"encoding {len(captions)} caption(s) on the host")
        self.texts = dict(zip(captions, setup.model.backbone.encode_text(captions) or ()))
        self.frame_of = first_frames(script.starts.stop, setup.model.codec.stride)

    def _cameras(self, start: int, stop: int) -> Cameras | None:
        cameras = self.script.cameras
        return cameras and cameras.take(self.frame_of[start:stop])

    def _read_caption(self, start: int) -> None:
        if start in self.script.captions:
            self.rollout.change_text(self.texts[self.script.captions[start]][None])

    def _block(self, start: int) -> Tensor:
        self._read_caption(start)
        path, cameras = self.folder / f"{start}.safetensors", self._cameras(start, start + self.script.starts.step)
        if (saved := read_or_discard(path, read_tensors)) is not None:
            self.rollout.replay(saved[0]["latents"], cameras)
            return saved[0]["latents"]
        latents = self.rollout.step(cameras)
        write_tensors(path, {"latents": latents})
        return latents

    def latents(self, report: Callable[[int], None]) -> Iterator[Tensor]:
        """Yield every latent [C, H, W], the given ones first. A block is made only when it is asked for."""
        if (given := self.script.given) is not None:
            with self.setup.precision():
                self._read_caption(0)
                self.rollout.observe(given[None], self._cameras(0, len(given)))
            yield from given
        for done, start in enumerate(self.script.starts, 1):
            with self.setup.precision():
                block = self._block(start)
            report(done)
            yield from block[0]


def generate(checkpoint: CausalModel | str | Path, out: Path, options: Mapping[str, Any]) -> Generation:
    """Write the video. After an interruption, the same call denoises only the blocks that are missing."""
    own = {name: value for name, value in options.items() if value is not None and value is not False}
    setup = Setup(checkpoint, {name: own.pop(name) for name in causal_setup.OPTIONS if name in own})
    model, named = setup.model, setup.policy(own.pop("policy", None))
    script = _along_path(model, own) if model.has_cameras else _from_text(model, own)
    length = script.starts.start + len(script.starts) * script.starts.step
    setup.check(named, length, decodes=True)

    out = out if out.suffix.lower() == ".mp4" else out / "video.mp4"
    if (
        isinstance(own.get("clip"), str | Path)
        and out.resolve() == Path(own["clip"], "video.mp4").expanduser().resolve()
    ):
        raise MemopsError(f"{out}: is the clip's own video. Use another --out.")
    scratch = out.with_name(f".{out.name}.blocks")
    with workspace.holding(scratch / ".lock", out):
        remove_abandoned(scratch.rglob(DRAFTS))
        folder = scratch / fingerprint(setup.digest, named.digest, script.digest)
        if saved := len(list(folder.glob("*.safetensors"))):
            log.info(f"going on after {saved} saved block(s), which are decoded again")
        rollout = CausalRollout(model, named.policy, seed=setup.seed, length=length)
        blocks = _Blocks(setup, rollout, script, folder)
        with bar(f"generating with the policy {named.name}", len(script.starts)) as report:
            frames = model.codec.decode(blocks.latents(report))
            video.write(folder / out.name, islice(frames, script.skipped, script.skipped + script.frames), script.fps)
        (folder / out.name).replace(out)
    shutil.rmtree(scratch, ignore_errors=True)
    return Generation(out, script.cameras and script.cameras.take(slice(script.skipped, None)))
