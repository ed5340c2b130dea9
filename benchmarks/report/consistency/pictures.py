"""A return beside its first visit, as a picture for the report."""

from pathlib import Path

import torch
from PIL import Image

from memops.files.storage import atomic

from ...datasets import video
from ...datasets.clip import Clip, Footage
from ...datasets.formats import images
from ...evaluation.scores import ClipScores
from ...provenance.fingerprints import fingerprint
from ...support.damaged_files import read_or_discard

_HEIGHT, _GAP = 120, 4


def add_worst(out: Path, scores: ClipScores, predicted: Footage, clip: Clip) -> None:
    """Write a picture of a clip's worst pair among the previews in `out`, and name it in that pair's scores."""
    if not scores.pairs:
        return
    pair = min(scores.pairs, key=lambda pair: pair.consistency)
    pair.picture = f"previews/{fingerprint(predicted.digest, pair.first, pair.again)}.jpg"
    if read_or_discard(out / pair.picture, images.read) is not None:
        return
    height, width = clip.footage.info.size
    size = (_HEIGHT, round(_HEIGHT * width / height))
    between = enumerate(predicted.frames(pair.first - clip.mark, pair.again - clip.mark + 1), pair.first)
    first, again = (video.resize(frame, size) for number, frame in between if number in (pair.first, pair.again))
    both = torch.cat([first, torch.full_like(first[:, :_GAP], 255), again], 1)
    with atomic(out / pair.picture) as draft:
        Image.fromarray(both.numpy()).save(draft, "JPEG", quality=80)
