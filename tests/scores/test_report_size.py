"""The page stays small enough to mail, however many rows and clips there are."""

import attrs
import torch
from helpers import TINY, walk

from benchmarks.datasets import video
from benchmarks.report import publish
from memops import harness

ROWS, CLIPS, FRAMES = 30, 200, 360


class Panning(harness.Dataset):
    """Long clips of a busy texture, which compress about as badly as a game's footage."""

    def clips(self, split, options):
        scene = video.resize(torch.randint(256, (24, 200, 3), generator=torch.Generator()).byte(), (48, 400))
        frames = torch.stack([scene.roll(2 * i, 1)[:, :64] for i in range(FRAMES + 10)])
        return [harness.Clip.from_frames(f"{split}-{n}", frames.roll(n, 1), walk(FRAMES + 10), 10) for n in range(3)]


def test_thirty_rows_of_two_hundred_long_clips_take_under_fifteen_megabytes(tmp_path):
    def truth_like(clip):
        return Panning().clips("", None)[0].pixels(None, clip.mark)

    results = harness.evaluate(truth_like, data=Panning, metrics="psnr", settings=TINY, out=tmp_path)
    row, views = results.row("truth_like"), results.views["1st"]
    unseen = [attrs.evolve(row.clips[0], name=f"more-{n}", preview=None) for n in range(CLIPS - len(row.clips))]
    views |= {clip.name: attrs.evolve(views["mem_test-0"], path=None, preview=None) for clip in unseen}
    results.rows = [attrs.evolve(row, name=f"model {n}", clips=row.clips + unseen) for n in range(ROWS)]
    publish.publish(tmp_path, results)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert len(page) < 15e6 and page.count("<video") > ROWS
