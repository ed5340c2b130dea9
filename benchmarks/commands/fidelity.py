"""How closely each cache policy follows the whole cache, on a model that has no cameras and no true video.

`full` makes a video from each caption. A policy then makes each block again from the same noise, with its own cache
of that same history, and the two blocks are compared. No difference is carried from one block to the next.
"""

import io
import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from memops import MemopsError, list_policies
from memops.causal.model import CausalModel
from memops.causal.rollout import CausalRollout
from memops.config import structure, unstructure
from memops.errors import suggest
from memops.files.storage import read_bytes, read_json, write_json, write_text
from memops.kv.policy import DEFAULT_BUDGET
from memops.registry import registry

from ..datasets.video import groups
from ..planning import workspace
from ..provenance.fingerprints import fingerprint
from ..provenance.parts import describe_code
from ..report import formats
from ..report.cells import Cell, Line, Table
from ..report.stats import Interval, interval
from ..support.damaged_files import read_or_discard
from ..support.progress import bar
from . import causal_setup
from .causal_setup import NamedPolicy, Setup
from .generate_causal import DEFAULT_FRAMES, block_starts

FORMAT = 1
FULL, OTHER_NOISE = "full", "full, with other noise"
_CAPTIONS_AT_ONCE = 32
"""An encoded caption takes 8 MB, and loading the encoder again takes a while."""
_MB = 10**6


@attrs.frozen
class Measurement:
    """One row on one caption."""

    errors: list[float]
    """Each block's mean squared difference from `full`'s, over the variance of `full`'s video."""
    seconds: list[float]
    """Each block's time, without decoding."""
    device_bytes: int
    """The most that the cache held, and the same for the host."""
    host_bytes: int


@attrs.frozen(eq=False)
class Fidelity:
    """Each row's measurement on each of the `captions`. Blocks before `first_block` fit every policy's budget."""

    captions: list[str]
    rows: dict[str, list[Measurement]]
    first_block: int
    skipped: dict[str, str]
    """The reason for each policy that could not run."""

    def differences(self, row: str) -> list[float]:
        """Give, for each caption, the root mean square difference from `full` in percent of its latents' deviation."""
        return [100 * statistics.fmean(made.errors[self.first_block :]) ** 0.5 for made in self.rows[row]]

    def table(self) -> Table:
        """Tabulate each row's difference beside its bytes and time."""
        scores = {row: np.array([self.differences(row)]) for row in self.rows}
        ranked = sorted(scores, key=lambda row: scores[row].mean())
        rivals = [row for row in ranked if row not in (FULL, OTHER_NOISE)]
        gaps = [interval(scores[row], minus=scores[rivals[0]]) for row in rivals[1:]]
        closest = rivals[0] if gaps and all(gap.excludes_zero for gap in gaps) else None
        lines = []
        for row in ranked:
            made = self.rows[row]
            seconds = statistics.median(each for own in made for each in own.seconds[self.first_block :])
            cells = {
                "Difference (%) ↓": Cell(interval(scores[row]), 1, best=row == closest, is_gap=True),
                "On the device (MB)": Cell(Interval(max(own.device_bytes for own in made) / _MB), 2),
                "On the host (MB)": Cell(Interval(max(own.host_bytes for own in made) / _MB), 2),
                "Block (ms)": Cell(Interval(1e3 * seconds), 1),
            }
            lines.append(Line(row, cells, control=row in (FULL, OTHER_NOISE)))
        notes = [
            "This measures fidelity to the whole cache, and not memory of a place, nor the video's quality.",
            "The difference is the root mean square between a policy's latents and those of full, given the same "
            f"noise and history, over their deviation, from block {self.first_block + 1} on. Brackets hold a 95% "
            "interval over captions. Times are wall-clock medians.",
            *(f"{name} was skipped: {reason}." for name, reason in self.skipped.items()),
        ]
        return Table(f"Fidelity to full, on {len(self.captions)} caption(s)", lines, notes)

    def __str__(self) -> str:
        return formats.text([self.table()])


def read_captions(path: Path) -> list[str]:
    """Read a caption from each line that is not blank."""
    content = read_bytes(path)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise MemopsError(f"{path}: is not UTF-8 text, at byte {error.start}. Save it as UTF-8.") from None
    return [line.strip() for line in io.StringIO(text, newline=None) if line.strip()]


def _policies(setup: Setup, wanted: Any) -> tuple[list[NamedPolicy], dict[str, str]]:
    """Build the policies besides `full`, and give the reason for each that this model cannot serve."""
    asked: list[Any] = []
    for item in wanted if isinstance(wanted, list | tuple) else [wanted]:
        for name in map(str.strip, item.split(",")) if isinstance(item, str) else [item]:
            asked += list_policies() if name == "all" else [name]
    policies, skipped = {}, {}
    for name in asked:
        kind = registry().find("policy", name.partition(":")[0]) if isinstance(name, str) else name
        if lack := setup.lack(kind):
            skipped[name if isinstance(name, str) else setup.policy(name).name] = lack
        elif kind.bounded:
            named = setup.policy(name)
            policies[named.name] = named
    if not policies:
        reasons = "".join(f"; {name}: {reason}" for name, reason in skipped.items())
        raise MemopsError(f"there is no policy to compare with full{reasons}")
    return list(policies.values()), skipped


def _measure(rollout: CausalRollout, blocks: int, history: Sequence[Tensor] | None) -> tuple[Measurement, list[Tensor]]:
    """Generate so many blocks: each after those of `history`, if there is one, or else after its own."""
    made, seconds, held = [], [], []
    for block in range(blocks):
        began = time.perf_counter()
        made.append(rollout.step(instead=history[block] if history else None))
        if rollout.model.device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
        held.append((rollout.cache.device_bytes, rollout.cache.host_bytes))
    variance = torch.stack(list(history or made)).var()
    errors = [float((ours - theirs).square().mean() / variance) for ours, theirs in zip(made, history or made)]
    return Measurement(errors, seconds, *map(max, zip(*held))), made


class _Bench:
    """Measures rows, and keeps each measurement in a file that is named for all that it depends on."""

    def __init__(self, setup: Setup, policies: Sequence[NamedPolicy], blocks: int, folder: Path) -> None:
        self.setup, self.blocks, self.folder = setup, blocks, folder
        full = setup.policy(FULL)
        self.rows = {FULL: (full, setup.seed), OTHER_NOISE: (full, setup.seed + 1)}
        self.rows |= {named.name: (named, setup.seed) for named in policies}
        self.length = blocks * setup.model.config.block
        for named, _ in self.rows.values():
            setup.check(named, self.length, decodes=False)
        self.code = describe_code("fidelity", _measure).key

    def _path(self, caption: str, row: str) -> Path:
        named, seed = self.rows[row]
        digests = (self.code, self.setup.digest, self.rows[FULL][0].digest, named.digest)
        return self.folder / f"{fingerprint(digests, seed, self.blocks, caption)}.json"

    def stored(self, caption: str, row: str) -> Measurement | None:
        return read_or_discard(
            self._path(caption, row), lambda path: structure(read_json(path), Measurement, str(path))
        )

    def missing(self, caption: str) -> list[str]:
        return [row for row in self.rows if self.stored(caption, row) is None]

    def measure(self, caption: str, text: Tensor) -> None:
        missing, history = self.missing(caption), None
        for row in dict.fromkeys([FULL, *missing]):
            named, seed = self.rows[row]
            with self.setup.precision():
                rollout = CausalRollout(
                    self.setup.model, named.policy, seed=seed, clip=caption, text=text[None], length=self.length
                )
                measured, made = _measure(rollout, self.blocks, history)
            del rollout  # or two caches would be held at once
            history = history or made
            if row in missing:
                write_json(self._path(caption, row), unstructure(measured))


def fidelity(
    checkpoint: CausalModel | str | Path,
    captions: str | Path | Sequence[str],
    *,
    out: str | Path,
    policy: Any = None,
    frames: int | None = None,
    **options: Any,
) -> Fidelity:
    """Score how closely each cache policy follows `full` on a text-to-video causal model, beside its bytes and time.

    `captions` is a file with one on each line, or a list. `policy` is one or several names or classes, and by default
    all. Each other flag of the command is a keyword. What is measured stays in `out`, so a stopped call goes on.

    The difference is the root mean square between a policy's block and `full`'s, in percent of the latents' deviation,
    with a 95% interval over captions. Blocks whose whole past fits the budget are left out. Bytes are the most that the
    cache held, and a block's time is the median, without decoding.
    """
    if unknown := options.keys() - causal_setup.OPTIONS:
        raise MemopsError(f"unknown option '{min(unknown)}'. {suggest(min(unknown), causal_setup.OPTIONS)}")
    given = read_captions(Path(captions).expanduser()) if isinstance(captions, str | Path) else captions
    lines = list(dict.fromkeys(given))
    if not lines:
        raise MemopsError(f"{captions}: holds no caption. Write one on each line.")
    setup = Setup(checkpoint, options, budget=DEFAULT_BUDGET)
    if setup.model.has_cameras or not setup.model.has_text:
        raise MemopsError("fidelity is for a text-to-video model. Score one that follows cameras with run's --policy.")
    policies, skipped = _policies(setup, policy or "all")
    starts = block_starts(setup.model, DEFAULT_FRAMES if frames is None else frames)
    least = min(named.policy.budget for named in policies)
    first_block = sum(start <= least for start in starts)
    if first_block == len(starts):
        raise MemopsError(
            f"every block of so short a video sees its whole past within a budget of {least} latents, so no policy "
            "would differ from full. Raise --frames, or lower the budget with --set model.budget=N."
        )

    folder = Path(out).expanduser()
    bench = _Bench(setup, policies, len(starts), folder / "measurements")
    with workspace.locked(folder):
        wanted = [caption for caption in lines if bench.missing(caption)]
        done = len(lines) - len(wanted)
        with bar("captions", len(lines)) as report:
            for group in groups(wanted, _CAPTIONS_AT_ONCE):
                for caption, text in zip(group, setup.model.backbone.encode_text(group)):
                    bench.measure(caption, text)
                    report(done := done + 1)
        rows = {row: [made for caption in lines if (made := bench.stored(caption, row))] for row in bench.rows}
        result = Fidelity(lines, rows, first_block, skipped)
        model = unstructure(setup.model.config)
        write_json(folder / "fidelity.json", {"format": FORMAT, "model": model, **unstructure(result)})
        write_text(folder / "fidelity.md", formats.markdown([result.table()]))
        write_text(folder / "fidelity.csv", formats.table_csv([result.table()]))
    return result
