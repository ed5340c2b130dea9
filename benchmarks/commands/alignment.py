"""Lines a prediction up with its truth: in shape, in its first frame, and in time.

Each is settled by a flag, or else by what the first frames show. What neither settles is refused.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from itertools import islice
from pathlib import Path

import attrs
import numpy as np
import torch
from torch import Tensor

from memops import MemopsError
from memops.interfaces import Size

from ..datasets import video
from ..datasets.clip import Clip, Footage
from ..datasets.formats.lens_choice import cropped_lenses
from ..datasets.formats.trajectory import nearest
from ..provenance.fingerprints import fingerprint
from ..support.messages import log

FITS = ("stretch", "crop", "mind")
STARTS = ("mark", "context")
MOST_SHORTFALL = 3
"""A video VAE with four frames to a latent cannot make up to three at a clip's end."""
_SAME_SHAPE, _SAME_RATE = 0.005, 0.01
"""854×480 passes for 16:9, and 23.976 frames a second for 24."""
_MINDS_SHAPES = 0.03
"""832×480 is this near to 16:9. MIND's published scores are of such frames, so its way with them stays."""
_MOST_JUDGED, _ENOUGH_VOTES, _FRAMES_JUDGED, _THUMBNAIL_HEIGHT = 8, 2, 6, 144
# One reading wins if its squared error is under this share of the other's.
_BETTER, _FAR_BETTER = 0.7, 0.25
_NOISE = 1.0
"""Squared grey levels. Frames that differ by less show nothing."""
_SAME_MOMENT = 0.25
"""Of the time between two true frames."""


@attrs.frozen(kw_only=True)
class Alignment:
    """What the user says of the predictions. Each field is the flag of that name. Without them:

    - A prediction of another rate is paired by number if it has a frame for each true one, and by time if the two last
      as long. Frames within a quarter of a frame of each other are then compared, and held until the next such pair.
    - One of another shape is stretched back, or compared with the same crop of the truth, as its first frames show.
      Within 3% of the truth's shape, it is cropped as MIND's evaluator does unless it is shown to be stretched.
    - One that opens with the context's last frame is scored from its second, if it has a frame to spare or plainly
      lags.

    Any other case is refused.
    """

    pred_fit: str | None = None
    pred_start: str | None = None
    pred_fps: float | None = None

    def __attrs_post_init__(self) -> None:
        if self.pred_fps is not None and not 0 < self.pred_fps < math.inf:
            raise MemopsError(f"--pred-fps must be a positive number, not {self.pred_fps}")


def _middle(frame: Tensor, shape: float) -> Tensor:
    """Crop the largest middle part of a frame [H, W, ...] that is `shape` times as wide as high."""
    height, width = frame.shape[:2]
    rows, columns = min(height, max(round(width / shape), 1)), min(width, max(round(height * shape), 1))
    top, left = (height - rows) // 2, (width - columns) // 2
    return frame[top : top + rows, left : left + columns]


@attrs.frozen(eq=False)
class _Edited:
    """The frames of `source` that the rising `picks` number, cropped to a `shape` or stretched to a `size`."""

    source: Footage
    picks: np.ndarray
    fps: Fraction
    shape: float | None = None
    size: Size | None = None

    @classmethod
    def whole(cls, source: Footage, **edits: object) -> "_Edited":
        return attrs.evolve(cls(source, np.arange(source.info.frames), source.info.fps), **edits)  # type: ignore[arg-type]

    @property
    def info(self) -> video.VideoInfo:
        height, width = self._cropped(torch.empty(self.source.info.size, device="meta")).shape
        return attrs.evolve(self.source.info, frames=len(self.picks), size=self.size or (height, width), fps=self.fps)

    @property
    def digest(self) -> str:
        return fingerprint(self.source.digest, self.picks.tolist(), self.shape, self.size)

    def _cropped(self, frame: Tensor) -> Tensor:
        return frame if self.shape is None else _middle(frame, self.shape).contiguous()

    def _picked(self, frames: Iterator[Tensor], picks: np.ndarray) -> Iterator[Tensor]:
        """`frames` start at the first of the `picks`."""
        for repeats, frame in zip(np.bincount(picks - picks[0]), frames):
            yield from [self._cropped(frame)] * repeats

    def frames(self, start: int, stop: int) -> Iterator[Tensor]:
        if len(picks := self.picks[start:stop]):
            for frame in self._picked(self.source.frames(int(picks[0]), int(picks[-1]) + 1), picks):
                yield video.resize(frame, self.size) if self.size else frame

    def depth(self) -> Iterator[Tensor] | None:
        maps = self.source.depth()
        return maps and self._picked(islice(maps, int(self.picks[0]), None), self.picks)


@attrs.frozen(eq=False)
class Pair:
    """A prediction and the clip that it continues, of whose frames from the mark on `count` are to be scored."""

    folder: Path
    footage: Footage
    truth: Clip
    count: int

    @property
    def future(self) -> int:
        return len(self.truth) - self.truth.mark

    @property
    def shape(self) -> float:
        height, width = self.footage.info.size
        return width / height

    @property
    def has_another_shape(self) -> bool:
        height, width = self.truth.footage.info.size
        return not math.isclose(self.shape, width / height, rel_tol=_SAME_SHAPE)

    @property
    def spare_frames(self) -> int:
        """How many frames it has beyond those that were asked for. A copy of the whole context is none."""
        found = self.footage.info.frames
        if found == self.count + 1 != self.future:
            return 1
        return 0 if found == len(self.truth) else max(found - self.future, 0)

    def thumbnail(self, frame: Tensor) -> Tensor:
        height = min(_THUMBNAIL_HEIGHT, self.footage.info.size[0], self.truth.footage.info.size[0])
        return video.resize(frame.contiguous(), (height, max(round(height * self.shape), 1))).float()

    def around_mark(self, after: int) -> Iterator[Tensor]:
        """Yield the context's last frame, and up to `after` true frames that follow it."""
        return self.truth.pixels(None, self.truth.mark - 1, self.truth.mark + min(after, self.future))


def _error(one: Tensor, other: Tensor) -> float:
    return float((one - other).square().mean()) + _NOISE


def _votes(pairs: Sequence[Pair], judge: Callable[[Pair], str | None]) -> set[str]:
    """Collect what the first clips show, where they show anything. One model wrote them all in one way."""
    return set(islice(filter(None, map(judge, pairs[:_MOST_JUDGED])), _ENOUGH_VOTES))


def _fit_shown(pair: Pair) -> str | None:
    first, truths = pair.thumbnail(next(pair.footage.frames(0, 1))), list(pair.around_mark(1))
    stretched = [pair.thumbnail(frame) for frame in truths]
    cropped = [pair.thumbnail(_middle(frame, pair.shape)) for frame in truths]
    errors = {
        fit: min(_error(first, frame) for frame in frames)
        for fit, frames in (("stretch", stretched), ("crop", cropped))
    }
    best, other = sorted(errors, key=errors.__getitem__)
    is_alike = errors[best] < _FAR_BETTER * float(stretched[0].var())
    return best if is_alike and errors[best] < _BETTER * errors[other] else None


def _fit_of(others: list[Pair], stretches: bool) -> str:
    """Find how predictions of another shape were made. With `stretches`, scoring takes them to be stretched."""
    pair, votes = others[0], _votes(others, _fit_shown)
    (height, width), (true_height, true_width) = pair.footage.info.size, pair.truth.footage.info.size
    found = f"{pair.folder}: is {width}×{height}, which is another shape than its truth's {true_width}×{true_height}"
    choices = "--pred-fit stretch is for the whole view, crop for its middle, and mind leaves the frames alone."
    if stretches and votes != {"crop"}:
        return "mind"
    if votes == {"stretch"}:
        log.warning(f"{found}. It is stretched back, which MIND's evaluator does not do. {choices}")
        return "stretch"
    if not stretches and math.isclose(pair.shape, true_width / true_height, rel_tol=_MINDS_SHAPES):
        log.warning(f"{found}. It is cropped as MIND's evaluator crops it, so the two are a little apart. {choices}")
        return "mind"
    if votes != {"crop"}:
        raise MemopsError(f"{found}, and its frames do not show why. {choices}")
    log.warning(f"{found}. It is a crop, so the truth is cropped too, which MIND's evaluator does not do. {choices}")
    return "crop"


def in_one_shape(pairs: list[Pair], fit: str | None, stretches: bool) -> list[Pair]:
    """Stretch predictions back to their truth's shape, or crop the truth as they were cropped."""
    if not (others := [pair for pair in pairs if pair.has_another_shape]):
        return pairs
    if (fit := fit or _fit_of(others, stretches)) == "mind":
        return pairs

    def mended(pair: Pair) -> Pair:
        truth, (height, width) = pair.truth, pair.truth.footage.info.size
        if fit == "stretch":
            return attrs.evolve(pair, footage=_Edited.whole(pair.footage, size=(height, width)))
        lenses = cropped_lenses(truth.cameras.intrinsics[0].numpy(), width / height / pair.shape)
        cameras = attrs.evolve(truth.cameras, intrinsics=torch.from_numpy(lenses)[None])
        footage = _Edited.whole(truth.footage, shape=pair.shape)
        return attrs.evolve(pair, truth=attrs.evolve(truth, footage=footage, cameras=cameras))

    return [mended(pair) if pair.has_another_shape else pair for pair in pairs]


def _start_shown(pair: Pair) -> str | None:
    """Say "mark" or "context" where that is certain, and "perhaps" where only the first frame is the context's."""
    count = min(_FRAMES_JUDGED, pair.footage.info.frames, pair.future)
    made = torch.stack([pair.thumbnail(frame) for frame in pair.footage.frames(0, count)])
    true = torch.stack([pair.thumbnail(frame) for frame in pair.around_mark(count)])
    from_context, from_mark = _error(made[0], true[0]), _error(made[0], true[1])
    if from_mark < _BETTER * from_context:
        return "mark"
    if from_context > (_BETTER if pair.spare_frames else _FAR_BETTER) * from_mark:
        return None
    if pair.spare_frames:
        return "context"
    if _error(made, made[:1]) < _FAR_BETTER * from_mark:  # a frozen video is the same from any start
        return None
    return "context" if _error(made[1:], true[1:-1]) < _FAR_BETTER * _error(made[1:], true[2:]) else "perhaps"


def _opens_with_context(pairs: list[Pair]) -> bool:
    """Judge predictions that all have spare frames, or that all have none."""
    votes, folder = _votes(pairs, _start_shown), pairs[0].folder
    flags = "Add --pred-start context if the model returns the frame that it is given, and otherwise --pred-start mark."
    if votes == {"context"}:
        log.warning(f"{folder}: its first frame is the last of the context, and is not scored")
    elif pairs[0].spare_frames and votes != {"mark"} and (votes or pairs[0].spare_frames == 1):
        raise MemopsError(f"{folder}: has frames to spare, and does not show if the first is the context's. {flags}")
    elif votes and "mark" not in votes:
        log.warning(f"{folder}: its first frame looks like the last of the context, and is scored as the next. {flags}")
    return votes == {"context"}


def opening(pairs: list[Pair], start: str | None) -> list[bool]:
    """Tell for each prediction whether it opens with its start frame, as an image-to-video model's does."""
    if start is not None:
        return [start == "context"] * len(pairs)
    groups = {spare: [pair for pair in pairs if bool(pair.spare_frames) == spare] for spare in (True, False)}
    opens = {spare: _opens_with_context(group) for spare, group in groups.items() if group}
    return [opens[bool(pair.spare_frames)] for pair in pairs]


def _by_time(pair: Pair, moments: np.ndarray, span: int) -> Pair:
    """Hold, in both videos, the frames that fall at one moment. `moments` count true frames from the mark."""
    closest = moments.round().astype(int)
    gaps = np.where((closest >= 0) & (closest < span), np.abs(moments - closest), np.inf)
    shared = np.flatnonzero(gaps <= max(_SAME_MOMENT, gaps.min()))
    made = shared[nearest(np.arange(span), moments[shared])]
    truth, mark = pair.truth, pair.truth.mark
    true = np.concatenate([np.arange(mark), mark + closest[made].clip(0, span - 1)])
    footage, cameras = _Edited(truth.footage, true, truth.fps), truth.cameras.take(torch.from_numpy(true))
    truth = attrs.evolve(truth, footage=footage, cameras=cameras, actions=truth.actions[true])
    return attrs.evolve(pair, footage=_Edited(pair.footage, made, truth.fps), truth=truth)


def in_time(pair: Pair, opens: bool, fps: float | None) -> tuple[Pair, str | None]:
    """Give the prediction a frame for each true one from the mark on. Also say how another rate was paired."""
    total, future = pair.footage.info.frames, pair.future
    found, rate, true_rate = total - opens, fps or float(pair.footage.info.fps), float(pair.truth.fps)
    by_number = attrs.evolve(pair, footage=_Edited.whole(pair.footage, picks=np.arange(1, total))) if opens else pair
    if not rate or math.isclose(rate, true_rate, rel_tol=_SAME_RATE):
        return by_number, None
    ratio, rates = true_rate / rate, f"predicted at {rate:g} fps, and the truth is at {true_rate:g} fps"
    one_each = f"{rates}. There is a frame for each true one, so they are paired by number."
    for span in (future, pair.count):
        if found == span:
            return by_number, one_each
        if found and abs(found * ratio - span) <= max(ratio, 1):
            done = "They last as long, so the frames that fall at the same moments are compared."
            return _by_time(pair, np.arange(total) * ratio - opens, span), f"{rates}. {done}"
    if abs(future - found) <= min(MOST_SHORTFALL, future // 20):
        return by_number, one_each
    raise MemopsError(
        f"{pair.folder}: {rates}. Its {found} frames are not one for each of the {pair.count} true ones, and their "
        f"{found / rate:.3g} s are not the truth's {pair.count / true_rate:.3g} s. Give its real rate as --pred-fps."
    )
