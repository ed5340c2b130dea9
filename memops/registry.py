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

from . import interfaces, siblings, sources
from .config import structure
from .errors import MemopsError, one_line, suggest
from .guards.isolation import isolated
from .kv.policy import DEFAULT_BUDGET, CachePolicy

hookimpl = pluggy.HookimplMarker("memops")
_hookspec = pluggy.HookspecMarker("memops")


@attrs.frozen
class Lazy:
    """A class in one of the packages beside `memops`, imported when it is first used."""

    module: str
    name: str


def _loaded(target: type | Lazy) -> Any:
    return getattr(siblings.load(target.module), target.name) if isinstance(target, Lazy) else target


KINDS: dict[str, type | Lazy] = {
    "operator": interfaces.MemoryOperator,
    "policy": CachePolicy,
    "objective": interfaces.Objective,
    "teacher": interfaces.Teacher,
    "backbone": interfaces.Backbone,
    "codec": interfaces.Codec,
    "estimator": interfaces.Estimator,
    "dataset": Lazy("benchmarks.datasets.base", "Dataset"),
    "metric": Lazy("benchmarks.evaluation.metrics.base", "Metric"),
    "model": Lazy("benchmarks.evaluation.models.base", "VideoModel"),
}
FROM_PYTHON = "given in Python"
_NOUNS = {"operator": "memory", "dataset": "data set"}
_HOOKS = {kind: f"memops_{kind}s" for kind in KINDS} | {"policy": "memops_policies"}


class UnknownComponent(MemopsError):
    """No component of this `kind` is registered under `name`."""

    kind: str
    name: str


class Hooks:
    """Each hook returns {name: class}."""

    @_hookspec
    def memops_operators(self) -> None: ...
    @_hookspec
    def memops_policies(self) -> None: ...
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
    @_hookspec
    def memops_datasets(self) -> None: ...
    @_hookspec
    def memops_metrics(self) -> None: ...
    @_hookspec
    def memops_models(self) -> None: ...


@attrs.frozen(eq=False)
class Entry:
    """With an `instance`, that is used in place of a new one."""

    target: type | Lazy
    origin: str
    instance: Any = None

    def load(self) -> Any:
        return _loaded(self.target)


class Registry:
    """A faulty plugin never stops the others: what went wrong with it is kept in `faults`."""

    def __init__(self) -> None:
        self.entries: dict[str, dict[str, Entry]] = {kind: {} for kind in KINDS}
        self.faults: list[str] = []
        self.loaded: list[str] = []
        """What `load_plugin` was given, so that another process can load the same."""
        self._manager = pluggy.PluginManager("memops")
        self._manager.add_hookspecs(Hooks)
        self.add("built-in", lambda: importlib.import_module("memops.builtin"))
        for point in importlib.metadata.entry_points(group="memops"):
            self.add(point.dist.name if point.dist else point.name, point.load)

    def add(self, origin: str, load: Callable[[], object]) -> list[str]:
        """Register the plugin that `load` returns, unless it is known. Returns its faults."""
        faults = []
        try:
            with isolated():
                plugin = load()
            if self._manager.is_registered(plugin):
                return []
            self._remove(origin)
            self._manager.register(plugin, f"{origin}#{id(plugin)}")
            offers = [
                (kind, name, target)
                for kind in KINDS
                for hook in getattr(self._manager.hook, _HOOKS[kind]).get_hookimpls()
                if hook.plugin is plugin
                for name, target in hook.function().items()
            ]
            if not offers:
                faults.append("registers nothing. Define memops_operators() and mark it with @memops.hookimpl.")
            faults += filter(None, (self._enter(*offer, origin) for offer in offers))
        except Exception as error:
            self._remove(origin)
            faults.append(f"failed to load: {one_line(error)}")
        faults = [f"plugin {origin}: {fault}" for fault in faults]
        self.faults += faults
        return faults

    def _remove(self, origin: str) -> None:
        """Forget an earlier version of a plugin."""
        self.faults = [fault for fault in self.faults if not fault.startswith(f"plugin {origin}: ")]
        for kind, entries in self.entries.items():
            self.entries[kind] = {name: entry for name, entry in entries.items() if not self._same(entry, origin)}

    @staticmethod
    def _same(entry: Entry, origin: str) -> bool:
        """A file is the same plugin by whichever path it is named."""
        return entry.origin == origin or (
            origin.endswith(".py") and Path(entry.origin).resolve() == Path(origin).resolve()
        )

    def _enter(self, kind: str, name: str, target: Any, origin: str, instance: Any = None) -> str | None:
        name = name.lower()
        if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", name) or name == "all":
            return f"'{name}' cannot name a component. Use letters, digits, '-', '_' and '.'."
        taken = self.entries[kind].get(name)
        if taken and taken.origin != FROM_PYTHON:
            return f"the {kind} name '{name}' is taken by {taken.origin}. Rename it."
        if not isinstance(target, Lazy) and not (isinstance(target, type) and issubclass(target, _loaded(KINDS[kind]))):
            package = "memops.harness" if isinstance(KINDS[kind], Lazy) else "memops"
            return f"'{name}' must be a subclass of {package}.{_loaded(KINDS[kind]).__name__}."
        self.entries[kind][name] = Entry(target, origin, instance)
        return None

    def adopt(self, kind: str, cls: type, instance: Any = None) -> str:
        """Register a class that no plugin offers, or one instance of a class, and return its name.

        `MyMemory` is named `my-memory`. A class that is defined again, as in a notebook, replaces its namesake.
        """
        known = next((name for name, entry in self.entries[kind].items() if _is_entry_of(entry, cls)), None)
        if known and instance is None:
            return known
        name = f"{known}-instance" if known else re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", cls.__name__).strip("_").lower()
        if fault := self._enter(kind, name, cls, FROM_PYTHON, instance):
            raise MemopsError(fault)
        return name

    def find(self, kind: str, name: str) -> Any:
        """The class registered under a name, in any case."""
        if entry := self.entries[kind].get(name.lower()):
            return entry.load()
        sentences = [f"unknown {_NOUNS.get(kind, kind)} '{name}'.", suggest(name, self.entries[kind]), *self.faults]
        error = UnknownComponent(" ".join(sentences))
        error.kind, error.name = kind, name
        raise error


def _is_entry_of(entry: Entry, cls: type) -> bool:
    if entry.origin == FROM_PYTHON:
        return False
    if isinstance(entry.target, Lazy):
        return entry.target.name == cls.__name__ and entry.load() is cls
    return entry.target is cls


@functools.cache
def registry() -> Registry:
    return Registry()


def _import(source: str) -> object:
    """The module, imported afresh if it or a module of the user's that it imports was edited."""
    path = Path(source).expanduser().resolve() if source.endswith(".py") else None
    name = source if path is None else "memops_plugin_" + re.sub(r"\W", "_", str(path))
    if name in sys.modules and not sources.forget_if_edited(sys.modules[name]):
        return sys.modules[name]
    if path is None:
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it finds the modules beside it, as a script would
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # never from a cache, which may miss an edit
    except BaseException:
        del sys.modules[name]
        raise
    return module


def load_plugin(source: str | Path) -> None:
    """Register the hooks of a `.py` file or an importable module. After an edit, this loads the new version."""
    if str(source) not in registry().loaded:
        registry().loaded.append(str(source))
    if faults := registry().add(str(source), lambda: _import(str(source))):
        raise MemopsError(" ".join(faults))


def configure(kind: str, given: str | type, settings: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return the class of a component that is given by name or as a class, and its checked config."""
    if isinstance(given, str):
        cls = registry().find(kind, given)
        return cls, structure(settings, cls.Config, given)
    base = _loaded(KINDS[kind])
    if not (isinstance(given, type) and issubclass(given, base)):
        raise MemopsError(f"expected a name or a subclass of {base.__name__}, not {given!r:.60}")
    return given, structure(settings, given.Config, given.__name__)  # type: ignore[attr-defined]


def create(kind: str, given: str | type, settings: Mapping[str, Any], **arguments: Any) -> Any:
    cls, config = configure(kind, given, settings)
    instance = registry().entries[kind][given.lower()].instance if isinstance(given, str) else None
    return cls(config, **arguments) if instance is None else instance


def list_operators() -> list[str]:
    """The names of all registered memories."""
    return list(registry().entries["operator"])


def create_operator(
    name: str | type, *, width: int, latent_shape: interfaces.LatentShape, budget: int, **config: Any
) -> interfaces.MemoryOperator:
    """A memory for tokens of `width` channels, latents of shape (C, H, W) and a `budget` in tokens."""
    return create("operator", name, config, width=width, latent_shape=tuple(latent_shape), budget=budget)


def list_policies() -> list[str]:
    """List the names of all registered cache policies."""
    return list(registry().entries["policy"])


def create_policy(name: str, /, *, budget: int = DEFAULT_BUDGET, **config: Any) -> CachePolicy:
    """Build a cache policy that lets a block attend to `budget` past latents."""
    policy = create("policy", name, config, budget=budget)
    policy.check()
    return policy


def create_objective(
    name: str | type, *, width: int, grid: interfaces.Size, channels: int, **config: Any
) -> interfaces.Objective:
    """A loss for tokens of `width` channels, and a teacher with this `grid` of `channels` features."""
    return create("objective", name, config, width=width, grid=tuple(grid), channels=channels)


def create_teacher(name: str | type, *, size: interfaces.Size, **config: Any) -> interfaces.Teacher:
    """A frozen teacher for frames of `size` (height, width)."""
    return create("teacher", name, config, size=tuple(size)).requires_grad_(False).eval()
