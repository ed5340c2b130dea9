"""Finds components by name, through pluggy hooks. Built-ins register as any plugin does."""

import functools
import importlib
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import pluggy

from . import interfaces, siblings
from .config import structure
from .errors import MemopsError, one_line, suggest

hookimpl = pluggy.HookimplMarker("memops")
_hookspec = pluggy.HookspecMarker("memops")

KINDS: dict[str, type] = {
    "operator": interfaces.MemoryOperator,
    "objective": interfaces.Objective,
    "teacher": interfaces.Teacher,
    "backbone": interfaces.Backbone,
    "codec": interfaces.Codec,
    "estimator": interfaces.Estimator,
}


class Hooks:
    """Each hook returns {name: class}."""

    @_hookspec
    def memops_operators(self) -> None: ...
    @_hookspec
    def memops_objectives(self) -> None: ...
    @_hookspec
    def memops_teachers(self) -> None: ...
    @_hookspec
    def memops_backbones(self) -> None: ...
    @_hookspec
    def memops_codecs(self) -> None: ...
    @_hookspec
    def memops_estimators(self) -> None: ...


@attrs.frozen
class Lazy:
    """A class in one of the packages beside `memops`, imported when it is first used."""

    module: str
    name: str


@attrs.frozen
class Entry:
    target: type | Lazy
    origin: str

    def load(self) -> Any:
        if isinstance(self.target, Lazy):
            return getattr(siblings.load(self.target.module), self.target.name)
        return self.target


class Registry:
    """A faulty plugin never stops the others: what went wrong with it is kept in `faults`."""

    def __init__(self) -> None:
        self.entries: dict[str, dict[str, Entry]] = {kind: {} for kind in KINDS}
        self.faults: list[str] = []
        self._manager = pluggy.PluginManager("memops")
        self._manager.add_hookspecs(Hooks)
        self.add("built-in", lambda: importlib.import_module("memops.builtin"))
        for point in importlib.metadata.entry_points(group="memops"):
            self.add(point.dist.name if point.dist else point.name, point.load)

    def add(self, origin: str, load: Callable[[], object]) -> list[str]:
        """Register the plugin that `load` returns, unless it is known. Returns its faults."""
        faults = []
        try:
            plugin = load()
            if self._manager.is_registered(plugin):
                return []
            self._manager.register(plugin, f"{origin}#{id(plugin)}")
            offers = [
                (kind, name, target)
                for kind in KINDS
                for hook in getattr(self._manager.hook, f"memops_{kind}s").get_hookimpls()
                if hook.plugin is plugin
                for name, target in hook.function().items()
            ]
            if not offers:
                faults.append("registers nothing. Define memops_operators() and mark it with @memops.hookimpl.")
            faults += filter(None, (self._enter(*offer, origin) for offer in offers))
        except Exception as error:
            faults.append(f"failed to load: {one_line(error)}")
        faults = [f"plugin {origin}: {fault}" for fault in faults]
        self.faults += faults
        return faults

    def _enter(self, kind: str, name: str, target: Any, origin: str) -> str | None:
        name = name.lower()
        if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", name) or name == "all":
            return f"'{name}' cannot name a component. Use letters, digits, '-', '_' and '.'."
        if taken := self.entries[kind].get(name):
            return f"the {kind} name '{name}' is taken by {taken.origin}. Rename it."
        if not isinstance(target, Lazy) and not (isinstance(target, type) and issubclass(target, KINDS[kind])):
            return f"'{name}' must be a subclass of memops.{KINDS[kind].__name__}."
        self.entries[kind][name] = Entry(target, origin)
        return None

    def find(self, kind: str, name: str) -> Any:
        """The class registered under a name, in any case."""
        if entry := self.entries[kind].get(name.lower()):
            return entry.load()
        noun = "memory" if kind == "operator" else kind
        raise MemopsError(" ".join([f"unknown {noun} '{name}'.", suggest(name, self.entries[kind]), *self.faults]))


@functools.cache
def registry() -> Registry:
    return Registry()


def _import(source: str) -> object:
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = Path(source).resolve()
    name = "memops_plugin_" + re.sub(r"\W", "_", str(path))
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def load_plugin(source: str | Path) -> None:
    """Register the hooks of a `.py` file or an importable module."""
    if faults := registry().add(str(source), lambda: _import(str(source))):
        raise MemopsError(" ".join(faults))


def configure(kind: str, name: str, settings: Mapping[str, Any]) -> tuple[Any, Any]:
    """A component's class, and its checked config."""
    cls = registry().find(kind, name)
    return cls, structure(settings, cls.Config, name)


def create(kind: str, name: str, settings: Mapping[str, Any], **arguments: Any) -> Any:
    cls, config = configure(kind, name, settings)
    return cls(config, **arguments)


def list_operators() -> list[str]:
    """The names of all registered memories."""
    return list(registry().entries["operator"])


def create_operator(
    name: str, *, width: int, latent_shape: interfaces.LatentShape, budget: int, **config: Any
) -> interfaces.MemoryOperator:
    """A memory for tokens of `width` channels, latents of shape (C, H, W) and a `budget` in tokens."""
    return create("operator", name, config, width=width, latent_shape=tuple(latent_shape), budget=budget)


def create_objective(
    name: str, *, width: int, grid: interfaces.Size, channels: int, **config: Any
) -> interfaces.Objective:
    """A loss for tokens of `width` channels, and a teacher with this `grid` of `channels` features."""
    return create("objective", name, config, width=width, grid=tuple(grid), channels=channels)


def create_teacher(name: str, *, size: interfaces.Size, **config: Any) -> interfaces.Teacher:
    """A frozen teacher for frames of `size` (height, width)."""
    return create("teacher", name, config, size=tuple(size)).requires_grad_(False).eval()
