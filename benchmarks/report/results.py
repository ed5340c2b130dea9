"""Results as classes, and as `results.json`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs

from memops import MemopsError
from memops.config import Choice, Sparse, beside, structure, unstructure
from memops.errors import one_line, suggest
from memops.files.storage import check_format, read_json, write_json

from ..datasets.base import ACTION_TEST, MEMORY_TEST, MIRROR_TEST
from ..datasets.mirror import Mirror
from ..evaluation.config import DINO_NOTE
from ..evaluation.metrics.base import Column
from ..evaluation.scores import Summary
from ..provenance.parts import Part

FORMAT = 1
MAX_BYTES = 2**30
PERSPECTIVES = {"1st": "first person", "3rd": "third person"}
TESTS = {MEMORY_TEST: "Memory test", ACTION_TEST: "Action-space test", MIRROR_TEST: "Mirror test"}

_FIRST_RELEASE_COLUMNS = {
    "mse": Column("MSE", 4, higher=False),
    "psnr": Column("PSNR", 2, higher=True),
    "ssim": Column("SSIM", 3, higher=True),
    "lpips": Column("LPIPS", 3, higher=False),
    "dino": Column("DINOv3", 6, higher=False, note=DINO_NOTE),
    "rpe_trans": Column("RPE trans.", 3, higher=False, estimator="estimator", pays_stillness=True),
    "rpe_rot": Column("RPE rot.", 2, higher=False, estimator="estimator"),
    "reprojection": Column("Reproj.", 1, higher=True, estimator="depth_estimator"),
}
"""Results of version 0.1.0 do not describe their columns."""


@attrs.frozen(kw_only=True)
class Cost(Sparse):
    """What a row costs. Sizes are the largest over clips. What does not apply to a row, or is not known, is None."""

    tokens: int | None = None
    """The memory's tokens that the backbone read for a chunk, or the cached tokens that it attended to."""
    budget: int | None = None
    """The most tokens that it was allowed."""
    parameters: int | None = None
    """The memory's own weights."""
    state_bytes: int | None = None
    """A memory's state at the end of a clip."""
    device_bytes: int | None = None
    """The keys and values that a cache policy holds on the device."""
    host_bytes: int | None = None
    """The keys and values that it has archived on the host."""
    train_seconds: float | None = None
    """Wall-clock time."""
    chunk_seconds: float | None = None
    """The median wall-clock time of a chunk."""
    chunk_quartiles: tuple[float, float] | None = None
    """The seconds between which the middle half of the timed chunks lie."""
    chunk_flops: int | None = None
    """The floating-point operations in a chunk's matrix products, convolutions and attention."""
    memory_over_backbone: float | None = None
    """The median time spent outside the backbone, as a share of the time in it."""


@attrs.frozen
class Varied:
    """A row's place on the axis of `--vary`. The rows of one `series` differ in that setting alone."""

    series: str
    value: Any
    place: int
    """The value's number, in the order that the values were given."""


@attrs.define(kw_only=True, repr=False)
class Row(Summary):
    """One method with one seed, on one task. Its own scores are the memory test's; `tests` has the others."""

    name: str
    """What tables call it. Rows that share a name differ in seed, task or perspective."""
    perspective: str
    """`1st` or `3rd` person."""
    seed: int
    """The seed of its training and of its noise."""
    kind: str
    """`memory`, `policy`, `model` (someone's whole world model), `prediction` (videos or a function) or `control`."""
    task: str | None = None
    """In a data set of several tasks, the one whose clips it was scored on."""
    about: str | None = None
    """For a control, what it shows."""
    memory: Choice | None = None
    """The memory's name and settings."""
    policy: Choice | None = None
    """The cache policy's name and settings."""
    model: Choice | None = None
    """The outside model's name and settings."""
    backbone: str | None = None
    """The weights that a policy ran on, or that a memory's training began from. Tables say where rows differ in it."""
    objectives: list[Choice] | None = None
    """The losses that the memory was trained with, beside the backbone's."""
    teacher: str | None = beside("objectives")
    """The geometry teacher of those losses."""
    uses_depth: bool | None = None
    """Whether it was given true depth."""
    revisit: float | None = None
    """The share of its generated frames whose place the context showed."""
    varied: Varied | None = None
    """Its place on the axis of `--vary`, if that setting reaches it."""
    cost: Cost | None = None
    """Its sizes, times and FLOPs."""
    curve: list[dict[str, Any]] | None = None
    """Its training losses, each point with its `step`."""
    validation: list[dict[str, Any]] | None = None
    """Its `psnr` on held-out clips during training, each point with its `step`."""
    stride: int | None = None
    """The frames in a latent, which turns the numbers in `kept` into frames."""
    kept: dict[str, Any] | None = None
    """For the clips that the report shows, by name: the latents that each chunk drew on."""
    glimpses: dict[str, str] | None = None
    """For the same clips: the file with a picture of what the middle chunk drew on."""
    estimator: str | None = None
    """What estimated cameras from its videos, for the pose errors."""
    depth_estimator: str | None = None
    """What estimated depth from them, for the reprojection score."""
    tests: dict[str, Summary] = attrs.field(factory=dict)
    """The scores of the action-space test and the mirror test."""
    mirror: Mirror | None = None
    """Whose paths its mirror test took."""
    provenance: dict[str, Part] | None = None
    """By role, the settings, weights and code that it rests on. It is stale when one of them changes."""
    weights: str | None = None
    """The digest of its checkpoint."""
    folder: str | None = None
    """Where its videos and checkpoint are, inside the run's folder."""

    @property
    def is_control(self) -> bool:
        return self.kind == "control"

    @property
    def mirror_kind(self) -> Mirror:
        """Version 0.1.0 did not record it. Its runs made our own test, and its `score` took any videos."""
        return self.mirror or ("unknown" if self.kind == "prediction" else "ours")

    def scores(self, test: str) -> Summary:
        return self if test == MEMORY_TEST else self.tests.get(test, Summary())

    def __repr__(self) -> str:
        task = f", task={self.task!r}" if self.task else ""
        return f"Row(name={self.name!r}, seed={self.seed}{task}, metrics={self.metrics})"


@attrs.frozen
class Absence(Sparse):
    """A row that is not in the tables, and why."""

    name: str
    error: str
    seed: int | None = None


@attrs.define(kw_only=True)
class View(Sparse):
    """What the report shows of a test clip. Only the first few have a path, and what follows it.

    `preview`, `walls` and `picture` name files: the true video, points of the map, and a picture of the `question`.
    """

    fps: float
    mark: int
    since_seen: list[Any]
    task: str | None = None
    path: list[Any] | None = None
    preview: str | None = None
    caption: str | None = beside("path")
    walls: str | None = None
    question: str | None = None
    picture: str | None = None


@attrs.define(kw_only=True, repr=False)
class Results(Sparse):
    """A table of rows. Print it, or take `rows`. Its attributes, but for `folder`, are the keys of `results.json`.

    protocol: what rows must share to stand in one table: data, size, horizon, estimators, model, training and code.
    columns, notes: how each metric is shown, and the sentences under every table.
    failures, stale: rows that failed, and rows that left the table because their code or weights changed.
    vary: the setting whose values the rows differ in.
    baseline: the row that more tables give each other row's paired difference from.
    ablations, views: each ablation's rows, and the paths and previews that the report shows.
    config, versions, hardware: every setting that the run used, and where it ran.
    folder: where the report and its previews are, if anywhere.
    """

    format: int = FORMAT
    protocol: dict[str, Any]
    rows: list[Row]
    columns: dict[str, Column] | None = None
    notes: list[str] | None = None
    vary: str | None = None
    baseline: str | None = None
    ablations: dict[str, list[str]] = attrs.field(factory=dict)
    failures: list[Absence] = attrs.field(factory=list)
    stale: list[Absence] | None = None
    views: dict[str, dict[str, View]] = attrs.field(factory=dict)
    config: dict[str, Any] = attrs.field(factory=dict)
    versions: dict[str, str] = attrs.field(factory=dict)
    hardware: str = ""
    runs: list[dict[str, Any]] | None = None
    folder: Path | None = attrs.field(default=None, init=False, eq=False)

    def row(self, name: str, *, seed: int | None = None, task: str | None = None) -> Row:
        """The one row of that name, and of that seed and task where there are several."""
        found = [row for row in self.rows if row.name == name and seed in (None, row.seed) and task in (None, row.task)]
        if len(found) != 1:
            names = ", ".join(dict.fromkeys(row.name for row in self.rows))
            remedy = "Give a seed or a task." if found else f"There are: {names}."
            raise MemopsError(f"{len(found)} rows are named '{name}'. {remedy}")
        return found[0]

    def described_columns(self) -> dict[str, Column]:
        """How each metric is shown, for results of any version."""
        if self.columns is not None:
            return self.columns
        keys = (key for row in self.rows for test in TESTS for key in row.scores(test).metrics)
        return _FIRST_RELEASE_COLUMNS | {key: Column(key, 6, higher=False) for key in keys if key.startswith("dino[")}

    def save(self, path: Path) -> None:
        """Write them as JSON."""
        write_json(path, unstructure(self), indent=None)

    @classmethod
    def load(cls, path: Path) -> "Results":
        """From `results.json`, or the folder that holds it."""
        path = path / "results.json" if path.is_dir() else path
        data = read_json(path, MAX_BYTES)
        check_format(data, FORMAT, path)
        try:
            results = structure(data, cls, "")
        except MemopsError as error:
            raise MemopsError(f"{path}: not whole results ({one_line(error)[:300]})") from None
        results.folder = path.parent
        return results

    def __repr__(self) -> str:
        from . import formats, tables  # they are built on these classes

        return formats.text(list(tables.build(self)))

    def _repr_html_(self) -> str:
        from . import page, tables

        return page.fragment(list(tables.build(self)))


@contextmanager
def reading(where: object) -> Iterator[None]:
    """Within this, results whose free-form parts are misshapen are bad input."""
    try:
        yield
    except MemopsError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise MemopsError(f"{where}: not whole results ({one_line(error)})") from error


def check_baseline(baseline: str, names: Iterable[str]) -> None:
    """Refuse a `--baseline` that is none of these rows."""
    known = list(dict.fromkeys(names))
    if baseline not in known:
        raise MemopsError(f"--baseline: no row is named '{baseline}'. {suggest(baseline, known)}")


def preview_file(folder: Path, name: str | None) -> Path | None:
    """The preview that results name, if it is a file in their own `previews` folder."""
    path = (folder / (name or "")).resolve()
    return path if path.parent == folder.resolve() / "previews" and path.is_file() else None
