"""The rows that a run asks for."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
from torch import Tensor

from memops import MemopsError, MemoryOperator, list_operators
from memops.config import Choice, unstructure
from memops.errors import suggest
from memops.registry import registry

from ..evaluation.controls import CONTROLS
from ..evaluation.makers.function import Predictor
from ..provenance.fingerprints import fingerprint
from ..support.faults import Faults
from .request import name_and_settings
from .resolver import choose, registered
from .spec import Spec

_LONGEST_SLUG = 60


def slug(name: str) -> str:
    """A folder's name that stands for `name` alone, on every system."""
    plain = re.sub(r"[^a-z0-9_.-]+", "-", name.lower()).strip("-.")[:_LONGEST_SLUG]
    return plain if plain == name else f"{plain}-{fingerprint(name)[:6]}".lstrip("-")


@attrs.frozen(eq=False)
class PlannedRow:
    """A row to make, with its seed: a `memory`, a `policy`, a `model`, a user's `predictor`, or else a control.

    A `swapped` row is the same model, handed another clip's context. `weights` are those that its memory starts from.
    """

    name: str
    memory: Choice | None = None
    objectives: tuple[Choice, ...] = ()
    teacher: Choice | None = None
    seed: int = 0
    swapped: bool = False
    predictor: Predictor | None = None
    weights: dict[str, Tensor] | None = None
    policy: Choice | None = None
    model: Choice | None = None
    needs_depth: bool = False

    @property
    def kind(self) -> str:
        """What `results.json` calls it."""
        subjects = {"memory": self.memory, "policy": self.policy, "model": self.model, "prediction": self.predictor}
        return next((kind for kind, subject in subjects.items() if subject is not None), "control")

    @property
    def reads_latents(self) -> bool:
        """Whether it rolls out a model of ours, on the run's codec."""
        return self.kind in ("memory", "policy")

    @property
    def label(self) -> str:
        return f"{self.name} (another clip's memory)" if self.swapped else self.name

    @property
    def needs_teacher(self) -> bool:
        return any(registry().find("objective", choice.name).needs_teacher for choice in self.objectives)

    def home(self, out: Path) -> Path:
        """The folder of its training, which a swapped row shares."""
        return out / "rows" / slug(self.name) / f"seed-{self.seed}"

    def folder(self, out: Path) -> Path:
        return self.home(out) / "swapped" if self.swapped else self.home(out)


def accepted(kind: str, name: str, changes: dict[str, Any]) -> dict[str, Any]:
    keys = attrs.fields_dict(registry().find(kind, name).Config)
    return {key: value for key, value in changes.items() if key in keys}


def _written(value: Any) -> str:
    """Text stays as it was typed, so that two values never share a name."""
    if isinstance(value, list | tuple):
        return f"[{','.join(repr(item) if isinstance(item, str) else _written(item) for item in value)}]"
    return value if isinstance(value, str) else str(value).lower().replace(" ", "")


def note(key: str, value: Any) -> str:
    return f"{key}={_written(value)}"


def changed(default: Choice, chosen: Choice) -> list[str]:
    return [note(key, value) for key, value in chosen.config.items() if value != default.config[key]]


def row_name(name: str, notes: Sequence[str]) -> str:
    return f"{name} [{', '.join(notes)}]" if notes else name


def _objective_names(asked: Any) -> list[str]:
    """From names joined by "+", classes, or a list of either."""
    names = []
    for item in asked if isinstance(asked, list | tuple) else [asked]:
        names += [registered("objective", item)] if isinstance(item, type) else str(item).lower().split("+")
    return [name for name in names if name != "none"]


def parse(given: Any, spec: Spec, trained: Choice | None = None) -> PlannedRow:
    """From NAME[:KEY=VALUE…], a class or an instance. `trained` is the memory of the run's checkpoint.

    The row's name lists each setting that is not the preset's, or the checkpoint's.
    """
    weights = None
    if isinstance(given, str):
        name, own = name_and_settings(given)
    elif isinstance(given, MemoryOperator):
        name, own = registered("operator", type(given)), unstructure(given.config)
        weights = {key: tensor.clone() for key, tensor in given.state_dict().items()} or None
    elif isinstance(given, type):
        name, own = registered("operator", given), {}
    else:
        raise MemopsError(f"a memory is a name, or a subclass or instance of MemoryOperator, not {given!r:.60}")
    usual = _objective_names(registry().find("operator", name).objectives)
    if name in CONTROLS:
        raise MemopsError(f"a memory cannot be called '{name}', which is a control. Rename it.")

    objective_names = _objective_names(own.pop("objective", spec.objective.get("name", usual)))
    changes = accepted("operator", name, spec.memory) | spec.named_memories.get(name, {}) | own
    memory = choose(spec.components, "memory", name, changes)
    notes = changed(choose(spec.components, "memory", name, {}), memory)
    if objective_names != usual:
        notes.append(f"objective={'+'.join(objective_names) or 'none'}")
    objectives = []
    for objective in objective_names:
        changes = accepted("objective", objective, spec.objective)
        objectives.append(choose(spec.components, "objective", objective, changes))
        notes += changed(choose(spec.components, "objective", objective, {}), objectives[-1])
    if trained and trained.name != name:
        notes.append(f"on {trained.name}'s backbone")
    needs_depth = registry().find("operator", name).needs_depth
    return PlannedRow(row_name(name, notes), memory, tuple(objectives), weights=weights, needs_depth=needs_depth)


def check_used(rows: Sequence[PlannedRow], spec: Spec) -> None:
    """A change to `memory`, `policy` or `objective` must reach at least one row."""
    used = {
        "memory": [row.memory for row in rows if row.memory],
        "policy": [row.policy for row in rows if row.policy],
        "objective": [objective for row in rows for objective in row.objectives],
    }
    names = {choice.name for choice in used["memory"]}
    if rows and (absent := spec.named_memories.keys() - names):
        raise MemopsError(f"the memory '{min(absent)}' has settings, and is not in this run. Add it to --memory.")
    for section, choices in used.items() if rows else ():
        known = {key for choice in choices for key in choice.config}
        if unused := getattr(spec, section).keys() - known - {"name"}:
            key = min(unused)
            raise MemopsError(f"no {section} in this run has the setting '{section}.{key}'. {suggest(key, known)}")


def _expanded(asked: Sequence[Any]) -> list[Any]:
    expanded: list[Any] = []
    for given in asked:
        expanded += list_operators() if isinstance(given, str) and given.lower() == "all" else [given]
    return expanded


def memory_rows(asked: Sequence[Any], spec: Spec, trained: Choice | None) -> tuple[list[PlannedRow], list[str]]:
    """Return the rows to train, and the names of the memories that are lost to a faulty plugin."""
    faults, lost = Faults(), []
    rows: dict[str, PlannedRow] = {}
    given_as: dict[str, Any] = {}
    for given in _expanded(asked):
        name = given.partition(":")[0].strip().lower() if isinstance(given, str) else None
        if name is not None and name not in list_operators():
            if name in CONTROLS:
                continue
            if registry().faults:
                lost.append(name)
                continue
        with faults.caught():
            row = parse(given, spec, trained)
            if name is None and given_as.setdefault(row.name, given) is not given:
                raise MemopsError(f"two different memories would both be the row '{row.name}'. Rename one class.")
            rows[row.name] = row
    faults.check()
    return list(rows.values()), lost


def with_seeds(rows: Sequence[PlannedRow], seeds: Sequence[int], spec: Spec) -> list[PlannedRow]:
    """Check the run's rows as a whole, and repeat them for each seed."""
    check_used(rows, spec)
    names = [*CONTROLS, *(row.name for row in rows)]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise MemopsError(f"two rows would both be called '{twice}'. Give one another name or label.")
    return [attrs.evolve(row, seed=seed) for seed in seeds for row in rows]
