"""Writes settings.md, which sets each preset's values beside the source's defaults.

autodoc and sphinx-argparse make the rest of the reference. Neither can join a class to its registered name and to the
presets, so this does.

Run it from the project's root: python -m docs.make_reference
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
from sphinx.pycode import ModuleAnalyzer

from benchmarks.planning import spec
from benchmarks.planning.presets import PRESETS
from memops.config import unstructure
from memops.model import ModelConfig
from memops.registry import registry

PAGE = Path(__file__).with_name("settings.md")
_GENERATED = "<!-- Written by make_reference.py. Edit the docstrings, and run: python -m docs.make_reference -->"
_OURS = ("memops", "benchmarks", "backbones", "teachers")


def _our_classes(cls: type) -> list[type]:
    return [base for base in reversed(cls.__mro__) if base.__module__.partition(".")[0] in _OURS]


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", "\\|")


def attribute_docs(cls: type) -> dict[str, str]:
    """Give the string under each attribute, as Sphinx reads it."""
    return {
        key: _one_line(" ".join(lines))
        for base in _our_classes(cls)
        for (owner, key), lines in ModuleAnalyzer.for_module(base.__module__).find_attr_docs().items()
        if owner == base.__qualname__
    }


def _value(value: Any) -> str:
    text = json.dumps(unstructure(value), separators=(",", ":"))
    return f"`{text.replace(chr(34), '')}`"


def _table(cls: type, section: str, keys: Any = None) -> Iterator[str]:
    """`section` is a preset's own, or a component's as "kind name"."""
    chosen = {name: tree.get(section, {}) for name, tree in PRESETS.items()}
    docs = attribute_docs(cls)
    yield from ("| Key | Default | Presets | Meaning |", "|---|---|---|---|")
    for key, field in attrs.fields_dict(cls).items():
        if keys is None or key in keys:
            default = _value(field.default.factory() if isinstance(field.default, attrs.Factory) else field.default)
            values = {name: _value(own[key]) for name, own in chosen.items() if key in own}
            if values.get("cpu-long") == values.get("cpu"):
                values.pop("cpu-long", None)
            presets = ", ".join(f"{name} {value}" for name, value in values.items() if value != default)
            yield f"| `{key}` | {default} | {presets} | {docs[key]} |"
    yield ""


def settings() -> Iterator[str]:
    yield from (_GENERATED, "", "# Settings", "")
    yield "For looking up a setting. Change one with `--set SECTION.KEY=VALUE`.\n"
    yield "Later layers win: the default, the preset, the data set's own"
    yield "choices, a checkpoint's model, and your changes. `cpu-long` is `cpu` where it is not named.\n"
    yield "## model\n"
    yield from _table(ModelConfig, "model", spec.MODEL_KEYS)
    for section, cls in spec.SECTIONS.items():
        yield f"## {section}\n"
        yield from _table(cls, section)
    yield "## Components\n"
    yield "Each section takes the keys of the component in use. `depth_estimator` takes an estimator's. `memory`,"
    yield "`policy` and `objective` change every row that has the key; `gim.keep` changes one memory, and"
    yield "`--memory NAME:KEY=VALUE` one row. A metric's keys go only in `--metrics NAME:KEY=VALUE`, and an outside"
    yield "model's only in `--model NAME:KEY=VALUE`.\n"
    for section, kind in spec.KINDS.items():
        entries = registry().entries[kind] if section != "depth_estimator" else {}
        for name, entry in entries.items():
            if entry.origin == "built-in" and attrs.fields(cls := entry.load().Config):
                yield f"### {section}: {name}\n"
                yield from _table(cls, f"{section} {name}")


def page() -> str:
    return "\n".join(settings())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
