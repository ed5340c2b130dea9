"""Writes api.md and settings.md from the code. Run it from the project's root: python -m docs.make_reference"""

import ast
import inspect
import json
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import attrs

import memops
from benchmarks.planning import spec
from benchmarks.planning.presets import PRESETS
from memops import geometry
from memops.config import unstructure
from memops.model import ModelConfig
from memops.registry import registry

FOLDER = Path(__file__).parent
_GENERATED = "<!-- Written by make_reference.py. Edit the docstrings, and run: python -m docs.make_reference -->"
_FIELD_LINE = re.compile(r"^(?=\w+(, \w+)?: )", re.MULTILINE)
_OURS = ("memops", "benchmarks", "backbones", "teachers")


def _our_classes(cls: type) -> list[type]:
    return [base for base in reversed(cls.__mro__) if base.__module__.partition(".")[0] in _OURS]


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", "\\|")


def attribute_docs(cls: type) -> dict[str, str]:
    """The string under each annotated attribute."""
    docs = {}
    for base in _our_classes(cls):
        body: Any = ast.parse(inspect.getsource(base)).body[0]
        for statement, following in pairwise(body.body):
            if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                docs[ast.unparse(statement.target)] = _one_line(ast.literal_eval(following.value))
    return docs


def _call(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    own = [one for one in signature.parameters.values() if one.name not in ("self", "cls")]
    bare = inspect.Signature([one.replace(annotation=one.empty) for one in own])
    return f"`{name}{re.sub(r'=(NOTHING|_Nothing.NOTHING|<.*?>)', '=…', str(bare))}`"


def _members(cls: type) -> Iterator[str]:
    docs = attribute_docs(cls)
    names = {name: None for base in _our_classes(cls) for name in (*docs, *vars(base)) if not name.startswith("_")}
    for name in names:
        member = getattr(cls, name, None)
        if inspect.isfunction(member) or inspect.ismethod(member):
            yield f"| {_call(name, member)} | {_one_line(inspect.getdoc(member))} |"
        elif isinstance(member, property):
            yield f"| `{name}` | {_one_line(member.__doc__)} |"
        elif name in docs:
            yield f"| `{name}` | {docs[name]} |"


def _entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### {name}\n"
    is_built_by_users = thing not in (memops.Embed, memops.MemopsError)
    if is_built_by_users:
        yield _call(name, thing) + "\n"
    if summary := inspect.cleandoc(thing.__doc__ or ""):
        yield _FIELD_LINE.sub("- ", summary) + "\n"
    if inspect.isclass(thing) and (members := list(_members(thing))):
        yield from ("| Member | |", "|---|---|", *members, "")


def api() -> Iterator[str]:
    yield from (_GENERATED, "", "# Python API", "")
    yield "B is the batch, T and L count frames, C, H and W are a latent's sizes, and d is the backbone's width."
    yield "Mark a plugin's hooks with `@memops.hookimpl`. The harness's `options` are [a run's flags](reference.md).\n"
    own = [name for name in memops.__all__ if name not in ("harness", "testing", "hookimpl")]
    modules = {
        "memops": (memops, own),
        "memops.harness": (memops.harness, memops.harness.__all__),
        "memops.geometry": (geometry, geometry.__all__),
        "memops.testing": (memops.testing, ["check_operator"]),
    }
    for title, (module, names) in modules.items():
        yield f"## {title}\n"
        for name in names:
            yield from _entry(name, getattr(module, name))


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
            values = {name: _value(own[key]) for name, own in chosen.items() if key in own}
            if values.get("cpu-long") == values.get("cpu"):
                values.pop("cpu-long", None)
            presets = ", ".join(f"{name} {value}" for name, value in values.items() if value != _value(field.default))
            yield f"| `{key}` | {_value(field.default)} | {presets} | {docs[key]} |"
    yield ""


def settings() -> Iterator[str]:
    yield from (_GENERATED, "", "# Settings", "")
    yield "Change one with `--set SECTION.KEY=VALUE`. Later layers win: the default, the preset, the data set's own"
    yield "choices, a checkpoint's model, and your changes. `cpu-long` is `cpu` where it is not named.\n"
    yield "## model\n"
    yield from _table(ModelConfig, "model", spec.MODEL_KEYS)
    for section, cls in spec.SECTIONS.items():
        yield f"## {section}\n"
        yield from _table(cls, section)
    yield "## Components\n"
    yield "Each section takes the keys of the component in use, and all but `memory` and `metric` take its `name`."
    yield "`depth_estimator` takes an estimator's. For one row, write `--memory NAME:KEY=VALUE`; a metric's keys go"
    yield "only in `--metrics NAME:KEY=VALUE`.\n"
    for section, kind in spec.KINDS.items():
        entries = registry().entries[kind] if section != "depth_estimator" else {}
        for name, entry in entries.items():
            if entry.origin == "built-in" and attrs.fields(cls := entry.load().Config):
                yield f"### {section}: {name}\n"
                yield from _table(cls, f"{section} {name}")


def pages() -> dict[Path, str]:
    return {FOLDER / "api.md": "\n".join(api()), FOLDER / "settings.md": "\n".join(settings())}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
