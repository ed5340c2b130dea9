"""The source files that a class runs on, as they were when they were imported.

A file counts if it is memops's or the user's own, and comments, docstrings and layout do not change its digest.
Installed libraries do not count: results record their versions. A library that lies elsewhere, such as a clone of
diffusers, counts as one whole, by the bytes of its files, since following its imports would take minutes.
"""

import ast
import functools
import hashlib
import importlib.util
import os
import site
import sys
import sysconfig
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import ModuleType

_ROOT = Path(__file__).resolve().parent.parent
_PACKAGES = ("memops", "backbones", "teachers", "benchmarks")
_EXPORTS = _ROOT / "memops" / "__init__.py"
COMPUTES_NOTHING = (
    "benchmarks/support",
    "benchmarks/provenance",
    "benchmarks/datasets/presets.py",
    "memops/__init__.py",
    "memops/registry.py",
    "memops/builtin.py",
    "memops/siblings.py",
    "memops/sources.py",
    "memops/harness.py",
    "memops/testing.py",
    "memops/errors.py",
)
"""Our files and folders that no digest covers."""
_MOST_FILES_FOLLOWED = 100
"""A package with more Python files than this is taken for a library."""
_INSTALL_FOLDERS = [
    Path(folder).resolve()
    for folder in (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
]
_INSTALL_PREFIXES = tuple(f"{folder}{os.sep}" for folder in _INSTALL_FOLDERS)
_OUR_PREFIXES = tuple(f"{_ROOT / package}{os.sep}" for package in _PACKAGES)

Import = tuple[int, str]
"""What a file may import, as (relative level, dotted name)."""

_imported: dict[Path, tuple[object, bytes]] = {}
"""Each file's content, with the spec of the import that ran it. A reload makes a new spec."""
_defined_by: "weakref.WeakKeyDictionary[type, bytes]" = weakref.WeakKeyDictionary()


@functools.cache
def _resolved(name: str) -> Path:
    return Path(name).resolve()


def file_of(module: ModuleType | None) -> Path | None:
    """Return None for a script, a notebook, or a module without Python source."""
    names = getattr(module, "__dict__", {})  # not getattr, which makes lazy modules import things
    file = names.get("__file__")
    if names.get("__name__") == "__main__" or not isinstance(file, str) or not file.endswith(".py"):
        return None
    return _resolved(file)


@functools.cache
def is_ours(path: Path) -> bool:
    return any(path.is_relative_to(_ROOT / package) for package in _PACKAGES)


@functools.cache
def computes_nothing(path: Path) -> bool:
    return any(path.is_relative_to(_ROOT / skipped) for skipped in COMPUTES_NOTHING)


@functools.cache
def is_installed(path: Path) -> bool:
    """Tell whether a file or folder belongs to a library in the environment's own folders."""
    installed = "site-packages" in path.parts or any(path.is_relative_to(folder) for folder in _INSTALL_FOLDERS)
    return installed and not is_ours(path)


@functools.cache
def _is_installed_file(file: str) -> bool:
    if file.startswith(_INSTALL_PREFIXES) and not file.startswith(_OUR_PREFIXES):
        return True  # without asking the file system
    return is_installed(_resolved(file))


@functools.cache
def _is_large(package: Path) -> bool:
    if is_ours(package) or not (package / "__init__.py").is_file():
        return False
    return any(islice(package.rglob("*.py"), _MOST_FILES_FOLLOWED, None))


def cloned_library(module_name: str) -> Path | None:
    """Return the folder of the large package that a loaded module belongs to, unless that package is installed."""
    top = file_of(sys.modules.get(module_name.partition(".")[0]))
    if top is None or top.name != "__init__.py" or is_installed(top):
        return None
    return top.parent if _is_large(top.parent) else None


@functools.cache
def _library_digest(package: Path) -> str:
    """Hashed once, since a process does not import a library twice."""
    digest = hashlib.sha256()
    for folder, inner, names in os.walk(package):
        inner.sort()
        for name in sorted(name for name in names if name.endswith(".py")):
            digest.update(name.encode() + _on_disk(Path(folder, name)))
    return digest.hexdigest()


def _on_disk(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _loaded_modules(own_package: str) -> dict[Path, ModuleType]:
    """Return by file the loaded modules that are ours or the user's own. They are a few among thousands."""
    is_library = functools.cache(lambda top: top != own_package and cloned_library(top) is not None)
    loaded = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or is_library(name.partition(".")[0]) or _is_installed_file(file):
            continue
        if path := file_of(module):
            loaded[path] = module
    return loaded


def _as_imported(path: Path, module: ModuleType | None) -> bytes:
    if module is None:
        return _imported[path][1] if path in _imported and _is_still_loaded(path) else _on_disk(path)
    if path not in _imported or _imported[path][0] is not module.__spec__:
        _imported[path] = module.__spec__, _on_disk(path)
    return _imported[path][1]


def _is_still_loaded(path: Path) -> bool:
    spec = _imported[path][0]
    return getattr(sys.modules.get(getattr(spec, "name", "")), "__spec__", None) is spec


def remember(cls: type) -> None:
    """Read the files of a class that is being defined."""
    module = sys.modules.get(cls.__module__)
    path = file_of(module)
    if path is not None:
        _defined_by[cls] = _as_imported(path, module)
    # Reading every loaded file is far quicker than parsing imports to find which of them this class uses.
    for file, loaded in _loaded_modules(cls.__module__.partition(".")[0]).items():
        _as_imported(file, loaded)


@functools.cache
def _parse(content: bytes) -> tuple[str, tuple[Import, ...]]:
    """Return a file's digest, and its imports. `memops.Tokens` counts as `from memops import Tokens`."""
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):  # a half-saved file that has not been imported yet
        return hashlib.sha256(content).hexdigest(), ()
    imports, attributes, names_of_memops = [], [], {"memops"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
            names_of_memops |= {alias.asname for alias in node.names if alias.name == "memops" and alias.asname}
        elif isinstance(node, ast.ImportFrom):
            package = node.module or ""
            imports += [(node.level, f"{package}.{alias.name}".strip(".")) for alias in node.names]
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            attributes.append((node.value.id, node.attr))
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    imports += [(0, f"memops.{name}") for owner, name in attributes if owner in names_of_memops]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest(), tuple(dict.fromkeys(imports))


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _top_level(name: str) -> list[Path]:
    """Find a top-level module without importing it: its folders, or its file without the suffix."""
    if name == "memops":
        return [_EXPORTS.parent]
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            if spec.submodule_search_locations:
                return [_resolved(folder) for folder in spec.submodule_search_locations]
            if spec.origin and spec.origin.endswith(".py"):
                return [_resolved(spec.origin).with_suffix("")]
    return []


def _deepest_file(start: Path, parts: list[str]) -> Path | None:
    stems = [start.joinpath(*parts[:depth]) for depth in range(len(parts), -1, -1)]
    files = (file for stem in stems for file in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")))
    return next(filter(Path.is_file, files), None)


def _exported(name: str) -> Iterator[Path]:
    """Yield the file that defines `memops.<name>`, or every such file for `*`."""
    for level, source in _parse(_on_disk(_EXPORTS))[1]:
        if name in ("*", source.rpartition(".")[2]):
            yield from _suppliers(_EXPORTS, level, source, own_package="")


def _suppliers(importer: Path, level: int, name: str, own_package: str) -> Iterator[Path]:
    """Yield the file that supplies an import, or the folder of a library that is not installed."""
    parts = name.split(".")
    starts = [importer.parents[level - 1]] if level else _top_level(parts[0])
    is_foreign = not level and parts[0] != own_package
    for start in starts:
        if is_foreign and is_installed(start):
            continue
        if is_foreign and _is_large(start):
            yield start
            continue
        found = _deepest_file(start, parts if level else parts[1:])
        if found == _EXPORTS and importer != _EXPORTS:
            yield from _exported(parts[-1])
        elif found:
            yield found


def _all_imported(importer: Path, imports: tuple[Import, ...], own_package: str) -> set[Path]:
    return {file for level, name in imports for file in _suppliers(importer, level, name, own_package)}


_all_imported_by_ours = functools.cache(_all_imported)
"""Where our own imports lead does not change while a process runs."""


def digests(modules: Iterable[ModuleType | None]) -> dict[Path, str]:
    """Return the digest, as it was imported, of each module's file and of all that those import in turn."""
    given = {path: module for module in modules if module and (path := file_of(module))}
    loaded, found = _loaded_modules(own_package="") | given, {}
    waiting = [(path, module.__name__.partition(".")[0]) for path, module in given.items()]
    while waiting:
        path, package = waiting.pop()
        if path in found or computes_nothing(path):
            continue
        if path.suffix != ".py":
            found[path] = _library_digest(path)
            continue
        package = "" if is_ours(path) else package
        found[path], imports = _parse(_as_imported(path, loaded.get(path)))
        resolve = _all_imported_by_ours if is_ours(path) else _all_imported
        waiting += [(file, package) for file in resolve(path, imports, package)]
    return found


def digest_at_definition(cls: type) -> str | None:
    """Return the digest of the file that defined a class. It is not today's if the class has outlived a reload."""
    return _parse(_defined_by[cls])[0] if cls in _defined_by else None


def digest_on_disk(path: Path) -> str:
    """Return today's digest of a file, or of a library's folder."""
    return _library_digest(path) if path.is_dir() else _parse(_on_disk(path))[0]


def forget_if_edited(module: ModuleType) -> bool:
    """If any of the user's files behind a module has changed, unload them all so that they are imported afresh."""
    own = {path: digest for path, digest in digests([module]).items() if not is_ours(path) and not is_installed(path)}
    if all(digest == digest_on_disk(path) for path, digest in own.items()):
        return False
    for name, loaded in list(sys.modules.items()):
        if (path := file_of(loaded)) in own:
            del sys.modules[name]
            # Python's own cache misses an edit that keeps the size and the second.
            Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
    importlib.invalidate_caches()
    return True
