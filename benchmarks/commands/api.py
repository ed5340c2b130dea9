"""The harness from Python. `memops.harness` has these functions, and the command line calls them."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import attrs

from memops import MemopsError, WorldModel
from memops.errors import suggest

from ..datasets.base import MEMORY_TEST
from ..datasets.clip import Clip
from ..evaluation.controls import CONTROLS
from ..evaluation.makers.function import Predictor
from ..evaluation.models.base import VideoModel
from ..experiment import runner
from ..planning import splits
from ..planning.plan import make_plan, resolved
from ..planning.request import Request, setting_key
from ..planning.rows import PlannedRow
from ..report import merge
from ..report.results import Results
from . import generate as generating
from . import generate_causal
from . import vary as varying
from .camera_path import Journey
from .causal_setup import is_causal_checkpoint
from .generate import Generation

_GENERATE_OPTIONS = (
    *("subfolder", "revision", "base", "seed", "horizon", "device"),
    *("perspective", "set", "settings", "config", "plugin"),
)


def run(memory: Any = None, **options: Any) -> Results:
    """Train, roll out and score each memory, beside the controls, and write the report.

    Each flag of the command is a keyword. Where a flag takes a name, its keyword also takes a class or an instance.
    `settings` is {"section.key": value}. A row that fails is listed in the results' `failures`.

    A class `MyMemory` gets the name `my-memory`. An instance of a memory brings its settings, and the weights to start
    from. Backbones, codecs and objectives are built for each row, so give their classes, as in `backbone=Mine` or
    `settings={"codec.name": Mine}`. A run with a class stays in one process unless `jobs` is given.
    """
    request = Request.of({"memory": memory, **options})
    return runner.run(make_plan(request)) if request.vary is None else varying.run(request)


def _one_run(options: dict[str, Any]) -> Request:
    request = Request.of(options)
    if request.vary is not None:
        raise MemopsError("vary makes several runs, so only harness.run takes it")
    return request


def train(memory: Any = None, **options: Any) -> WorldModel:
    """Train one memory, with the options of `run`, and return its model. Nothing is tested.

    A later `run` with the same `out` goes on from it.
    """
    return runner.train(make_plan(_one_run({"memory": memory, **options})))


def evaluate(
    model: WorldModel | str | Path | VideoModel | Predictor, *, name: str | None = None, **options: Any
) -> Results:
    """Score a model beside the controls, with the options of `run`. Without `out`, no file is left.

    `model` is a `WorldModel`, a checkpoint, a `VideoModel`, or any function from a `Clip` to its uint8 frames
    [H, W, 3] from the mark on. That clip has all its cameras and actions, but only its `context()` can be read.
    `name` names a function's row.
    """
    request = _one_run(options)
    with ExitStack() as scratch:
        folder = Path(scratch.enter_context(TemporaryDirectory(prefix="memops-")))
        request = attrs.evolve(request, out=request.out or folder / "out")
        if isinstance(model, WorldModel | str | Path):
            if name is not None:
                raise MemopsError("a world model's row is named for its memory. Leave out name.")
            if isinstance(model, WorldModel):
                model.save_pretrained(folder / "checkpoint")
                model = folder / "checkpoint"
            plan = make_plan(attrs.evolve(request, checkpoint=model))
        elif isinstance(model, VideoModel) or (isinstance(model, type) and issubclass(model, VideoModel)):
            if name is not None:
                raise MemopsError("a VideoModel's row is named by its label. Leave out name.")
            plan = make_plan(attrs.evolve(request, model=model))
        elif callable(model):
            label = name or getattr(model, "__name__", type(model).__name__)
            if label in CONTROLS:
                raise MemopsError(f"a row cannot be called '{label}', which is a control. Give another name.")
            plan = make_plan(request, outsider=PlannedRow(label, predictor=cast(Predictor, model)))
        else:
            raise MemopsError(f"evaluate takes a WorldModel, a checkpoint or a function, not {type(model).__name__}")
        results = runner.run(plan)
    if results.failures:
        raise MemopsError(f"{results.failures[0].name}: {results.failures[0].error}")
    if options.get("out") is None:
        results.folder = None
    return results


def generate(checkpoint: Any = None, *, out: str | Path, **options: Any) -> Generation:
    """Write a video from an `image` or a `clip`, along `keys` such as "w*8,left*24" or along a `path`.

    Each flag of the command is a keyword. `image` may also be a PIL image or uint8 [H, W, 3], `clip` a `Clip`, and
    `path` `Cameras` or camera-to-world matrices [T, 4, 4], in metres with OpenCV's axes.

    A causal model also takes a `policy` and a number of `frames`. A public one takes a `lora`, and starts from a
    `caption`; `caption_at` is such as {80: "…", "10s": "…"}.
    """
    if is_causal_checkpoint(checkpoint):
        return generate_causal.generate(checkpoint, Path(out).expanduser(), options)
    for name in generate_causal.OPTIONS:
        if options.pop(name, None) is not None:
            raise MemopsError(f"--{name.replace('_', '-')} is only for a causal model, such as starter:causal")
    own = attrs.fields_dict(Journey)
    known = [*own, *_GENERATE_OPTIONS]
    if unknown := options.keys() - known:
        raise MemopsError(f"unknown option '{min(unknown)}'. {suggest(min(unknown), known)}")
    journey = Journey(**{name: value for name, value in options.items() if name in own and value is not None})
    request = Request.of({name: value for name, value in options.items() if name not in own})
    with ExitStack() as scratch:
        if isinstance(checkpoint, WorldModel):
            folder = Path(scratch.enter_context(TemporaryDirectory(prefix="memops-")))
            checkpoint.save_pretrained(folder)
            checkpoint = folder
        return generating.generate(attrs.evolve(request, checkpoint=checkpoint), journey, Path(out).expanduser())


def load_clips(data: Any = None, split: str = MEMORY_TEST, **options: Any) -> list[Clip]:
    """One split of a data set or a folder, as a run with these options would have it.

    The splits are `train`, `validation`, `mem_test` and `action_space_test`.
    """
    found = resolved(_one_run({"data": data, **options}))
    return splits.read_split(found.dataset, split, found.spec)


def load_results(
    *runs: str | Path | Sequence[str | Path], vary: str | None = None, accept_changes: bool = False
) -> Results:
    """The results of a run's folder, or of its `results.json`. Several are merged, if they followed one protocol.

    They may differ in the one setting that `vary` names, and with `accept_changes` in their code.
    """
    paths = [path for given in runs for path in ([given] if isinstance(given, str | Path) else given)]
    if not paths:
        raise MemopsError("load_results needs a run's folder")
    loaded = [Results.load(Path(path).expanduser()) for path in paths]
    return merge.merge(loaded, vary=vary and setting_key(vary), accept_changes=accept_changes)
