"""The rows of `--model`: other people's whole world models."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from memops import MemopsError
from memops.config import Choice, defaults, portable
from memops.registry import create, registry

from ..datasets.base import MIRROR_TEST, Dataset
from ..evaluation.models.fitting import why_not
from ..support.faults import Faults
from .request import ITEM, name_and_settings
from .resolver import choose
from .rows import PlannedRow, note, row_name
from .spec import Spec
from .splits import Splits


def _split(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Read NAME[:KEY=VALUE…][,…]. A setting that is declared "verbatim", such as a command line, takes all the rest."""
    for item in ITEM.finditer(text):
        fields = attrs.fields(registry().find("model", item[0].partition(":")[0].strip()).Config)
        for key in (field.name for field in fields if field.metadata.get("verbatim")):
            if found := re.search(rf":\s*{key}=", item[0]):
                name, settings = name_and_settings(item[0][: found.start()])
                yield name, settings | {key: text[item.start() + found.end() :]}
                return
        yield name_and_settings(item[0])


def _row(given: Any, settings: dict[str, Any], spec: Spec) -> PlannedRow:
    choice = choose(spec.components, "video_model", given, settings)
    settings_class = registry().find("model", choice.name).Config
    usual, own = defaults(settings_class), portable(settings_class, choice.config)
    notes = [note(key, value) for key, value in own.items() if key not in usual or value != usual[key]]
    return PlannedRow(build(choice).label or row_name(choice.name, notes), model=choice)


def build(choice: Choice) -> Any:
    """Build a model, which loads no weights yet."""
    return create("model", choice.name, choice.config)


def model_rows(asked: Sequence[Any], spec: Spec) -> list[PlannedRow]:
    """Make a row of each name, class, instance, or pair of a class and its settings."""
    rows, faults = [], Faults()
    for given in asked:
        with faults.caught():
            pairs = _split(given) if isinstance(given, str) else [given if isinstance(given, tuple) else (given, {})]
            rows += [_row(model, settings, spec) for model, settings in pairs]
    faults.check()
    return rows


def check_can_run(row: PlannedRow, dataset: Dataset, splits: Splits, spec: Spec) -> None:
    assert row.model is not None
    model = build(row.model)
    for test, clips in splits.tests.items():
        if reason := why_not(model, dataset, clips, None if test == MIRROR_TEST else spec.score.horizon):
            raise MemopsError(f"{row.name}: {reason}")
