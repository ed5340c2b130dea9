"""The rows that a command asks for."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from memops import MemopsError, list_operators
from memops.config import Choice
from memops.errors import suggest
from memops.registry import registry

from ..datasets.clip import fingerprint
from ..evaluation.controls import CONTROLS
from .faults import Faults
from .overrides import assignment
from .settings import Settings, choose


@attrs.frozen
class Row:
    """A memory with its objectives and a seed; or, with no `memory`, the control of that name.

    A `swapped` row is the same model, handed another clip's context.
    """

    name: str
    memory: Choice | None = None
    objectives: tuple[Choice, ...] = ()
    seed: int = 0
    swapped: bool = False

    @property
    def label(self) -> str:
        return self.name + " (another clip's memory)" * self.swapped

    def folder(self, out: Path) -> Path:
        slug = re.sub(r"[^a-z0-9_.-]+", "-", self.name).strip("-.")[:60]
        unique = slug if slug == self.name else f"{slug}-{fingerprint(self.name)[:6]}"
        folder = out / "rows" / unique / f"seed-{self.seed}"
        return folder / "swapped" if self.swapped else folder


def _accepted(kind: str, name: str, changes: dict[str, Any]) -> dict[str, Any]:
    keys = attrs.fields_dict(registry().find(kind, name).Config)
    return {key: value for key, value in changes.items() if key in keys}


def _changed(default: Choice, chosen: Choice) -> list[str]:
    return [
        f"{key}={value}".lower().replace(" ", "")
        for key, value in chosen.config.items()
        if value != default.config[key]
    ]


def parse(text: str, settings: Settings, trained: Choice | None = None) -> Row:
    """NAME[:KEY=VALUE…]. The row's name lists each setting that is not the preset's, or the checkpoint's."""
    name, *assignments = (part.strip() for part in text.split(":"))
    name, own, preset = name.lower(), dict(map(assignment, assignments)), settings.preset
    usual = registry().find("operator", name).objectives
    if name in CONTROLS:
        raise MemopsError(f"a memory cannot be called '{name}', which is a control. Rename it.")
    if trained and trained.name != name:
        raise MemopsError(f"the checkpoint's memory is {trained.name}, not {name}. Leave out --memory.")
    asked = own.pop("objective", settings.objective.get("name", usual))
    asked = [asked] if not isinstance(asked, list | tuple) else asked
    names = [part for item in asked for part in str(item).lower().split("+") if part != "none"]

    start = trained.config if trained else {}
    memory = choose(preset, "memory", name, start | _accepted("operator", name, settings.memory) | own)
    notes = _changed(choose(preset, "memory", name, start), memory)
    notes += [] if names == list(usual) else [f"objective={'+'.join(names) or 'none'}"]
    objectives = [choose(preset, "objective", n, _accepted("objective", n, settings.objective)) for n in names]
    for objective in objectives:
        notes += _changed(choose(preset, "objective", objective.name, {}), objective)
    return Row(f"{name} [{', '.join(notes)}]" if notes else name, memory, tuple(objectives))


def check_used(rows: Sequence[Row], settings: Settings) -> None:
    """A change to `memory` or `objective` must reach at least one row."""
    used = {
        "memory": [row.memory for row in rows if row.memory],
        "objective": [objective for row in rows for objective in row.objectives],
    }
    for section, choices in used.items() if rows else ():
        known = {key for choice in choices for key in choice.config}
        if unused := getattr(settings, section).keys() - known - {"name"}:
            key = min(unused)
            raise MemopsError(f"no {section} in this run has the setting '{section}.{key}'. {suggest(key, known)}")


def plan(
    texts: Sequence[str], seeds: Sequence[int], settings: Settings, trained: Choice | None
) -> tuple[list[Row], list[str]]:
    """The rows to train, and the memories that are lost to a faulty plugin."""
    faults, rows, lost = Faults(), {}, []
    for text in (each for asked in texts for each in (list_operators() if asked.lower() == "all" else [asked])):
        name = text.partition(":")[0].strip().lower()
        if name not in list_operators() and name in CONTROLS:
            continue
        if name not in list_operators() and registry().faults:
            lost.append(name)
            continue
        with faults.caught():
            row = parse(text, settings, trained)
            rows[row.name] = row
    faults.check()
    check_used(list(rows.values()), settings)
    return [attrs.evolve(row, seed=seed) for seed in seeds for row in rows.values()], lost
