"""Rows along the axis of one setting."""

import re
from collections.abc import Sequence
from typing import Any

import attrs

from memops import MemopsError

from .results import Results, Row, Varied

_ABSENT = object()
_SET_BY_NAME = ("backbone", "codec")


def _dig(tree: Any, *keys: str) -> Any:
    for key in keys:
        tree = tree.get(key, _ABSENT) if isinstance(tree, dict) else _ABSENT
    return tree


def _of_component(choice: Any, name: str) -> Any:
    return _dig(choice, "name") if name == "name" else _dig(choice, "config", name)


def _of_run(results: Results, key: str) -> Any:
    section, _, name = key.partition(".")
    config = results.config
    places = (
        _dig(config, "model", "sampler", name) if section == "sampler" else _dig(config, section, name),
        _of_component(_dig(config, "model", section) if section in _SET_BY_NAME else _dig(config, section), name),
        _of_component(_dig(config, "dataset"), name) if section == "data" else _ABSENT,
    )
    return next((value for value in places if value is not _ABSENT), _ABSENT)


def _of_row(results: Results, row: Row, key: str) -> Any:
    """The setting's value in a row, or `_ABSENT` if it does not reach that row."""
    section, _, name = key.partition(".")
    if section in ("memory", "policy"):
        choice = getattr(row, section)
        return choice.config.get(name, _ABSENT) if choice else _ABSENT
    if section == "objective":
        own = row.objectives
        if own is None and row.memory:  # a swapped row's objectives stand only in its provenance
            own = [part for role, part in (row.provenance or {}).items() if role.startswith("objective")]  # type: ignore[misc]
        if name == "name":
            return _ABSENT if own is None else "+".join(choice.name for choice in own) or "none"
        return next((choice.config[name] for choice in own or () if name in choice.config), _ABSENT)
    if section == "teacher":
        teacher = (row.provenance or {}).get("teacher")
        return _ABSENT if teacher is None else teacher.name if name == "name" else teacher.config.get(name, _ABSENT)
    return _of_run(results, key)


def reaches(key: str) -> tuple[str, ...]:
    """The paths in a protocol that may differ between runs that differ in this setting."""
    section, _, name = key.partition(".")
    clips = ("data_hashes", "frames", "sources.data set")
    if section in ("world", "data"):
        return (*clips, "train") if name == "name" else clips
    if section in _SET_BY_NAME:
        return (
            (f"model.{section}", f"sources.{section}", "train.recolour")
            if name == "name"
            else (f"model.{section}.config.{name}",)
        )
    if section in ("estimator", "depth_estimator"):
        return ("estimator", "depth_estimator", "sources.estimator", "sources.depth_estimator")
    others = {"model.size": ("size", *clips), "score.horizon": ("frames",)}
    return (key, f"model.{key}", name if section == "score" else key, *others.get(key, ()))


def _without_note(name: str, key: str) -> str:
    """A row's name, without the note that gives this setting of its memory, policy or objective."""
    section, _, setting = key.partition(".")
    if section not in ("memory", "policy", "objective"):
        return name
    label = "objective" if key == "objective.name" else setting
    before, notes, after = re.fullmatch(r"(.*?)(?: \[(.*)\])?( \(.*\))?", name).groups("")  # type: ignore[union-attr]
    kept = [note for note in notes.split(", ") if note and not note.startswith(f"{label}=")]
    return f"{before} [{', '.join(kept)}]{after}" if kept else f"{before}{after}"


def _is_everywhere(row: Row, runs: Sequence[Results]) -> bool:
    """Whether every run has this very control."""
    return all(any(other.name == row.name and other.clips == row.clips for other in run.rows) for run in runs)


def placed(runs: Sequence[Results], key: str) -> list[list[Row]]:
    """Each run's rows, with those that the setting reaches named for its value and given their place on its axis."""
    values: list[Any] = []
    renamed: list[list[Row]] = []
    for run in runs:
        renamed.append([])
        for row in run.rows:
            value = _of_row(run, row, key)
            if value is _ABSENT or (row.memory is None and _is_everywhere(row, runs)):
                renamed[-1].append(row)
                continue
            value = list(value) if isinstance(value, tuple) else value
            values += [] if value in values else [value]
            series = _without_note(row.name, key)
            name = f"{series} @ {key}={str(value).replace(' ', '')}"
            renamed[-1].append(attrs.evolve(row, name=name, varied=Varied(series, value, values.index(value))))
    if len(values) < 2:
        raise MemopsError(f"these results do not differ in '{key}'. Check the setting's name, and that a row has it.")
    return renamed
