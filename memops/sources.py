"""The source files that a class runs on, as they were when they were imported.

A file counts if it is memops's or the user's own. Installed libraries do not: results record their versions.
Comments, docstrings and layout do not change a file's digest.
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
from pathlib import Path
from types import ModuleType

_ROOT = Path(__file__).resolve().parent.parent
_PACKAGES = ("memops", "backbones", "teachers", "benchmarks")
_LIBRARY_FOLDERS = [
    Path(folder).resolve()
    for folder in (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
]
_LIBRARY_PREFIXES = tuple(f"{folder}{os.sep}" for folder in _LIBRARY_FOLDERS)
_OUR_PREFIXES = tuple(f"{_ROOT / package}{os.sep}" for package in _PACKAGES)

_imported: dict[Path, tuple[object, bytes]] = {}
"""Each file's content, with the spec of the import that ran it. A reload makes a new spec."""
_defined_by: "weakref.WeakKeyDictionary[type, bytes]" = weakref.WeakKeyDictionary()


@functools.cache
def _resolved(name: str) -> Path:
    return Path(name).resolve()


def file_of(module: ModuleType | None) -> Path | None:
    """None for a script, a notebook, or a module without Python source."""
    names = getattr(module, "__dict__", {})  # not getattr, which makes lazy modules import things
    file = names.get("__file__")
    if names.get("__name__") == "__main__" or not isinstance(file, str) or not file.endswith(".py"):
        return None
    return _resolved(file)


@functools.cache
def is_ours(path: Path) -> bool:
    return any(path.is_relative_to(_ROOT / package) for package in _PACKAGES)


@functools.cache
def is_library(path: Path) -> bool:
    installed = "site-packages" in path.parts or any(path.is_relative_to(folder) for folder in _LIBRARY_FOLDERS)
    return installed and not is_ours(path)


@functools.cache
def _is_library_file(file: str) -> bool:
    if file.startswith(_LIBRARY_PREFIXES) and not file.startswith(_OUR_PREFIXES):
        return True  # without asking the file system
    return is_library(_resolved(file))


def _on_disk(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def loaded_modules() -> dict[Path, ModuleType]:
    """By file, the loaded modules that are ours or the user's own. They are a few among thousands."""
    loaded = {}
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and not _is_library_file(file) and (path := file_of(module)):
            loaded[path] = module
    return loaded


def _as_imported(path: Path, module: ModuleType | None) -> bytes:
    if module is None:
        return _on_disk(path)
    if path not in _imported or _imported[path][0] is not module.__spec__:
        _imported[path] = module.__spec__, _on_disk(path)
    return _imported[path][1]


def remember(cls: type) -> None:
    """Read the files of a class that is being defined."""
    module = sys.modules.get(cls.__module__)
    path = file_of(module)
    if path is not None:
        _defined_by[cls] = _as_imported(path, module)
    # Reading every loaded file is far quicker than parsing imports to find which of them this class uses.
    for file, loaded in loaded_modules().items():
        _as_imported(file, loaded)


@functools.lru_cache(maxsize=1024)
def _parse(content: bytes) -> tuple[str, tuple[tuple[int, str], ...]]:
    """A file's digest, and what it may import as (relative level, dotted name)."""
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):  # a half-saved file that has not been imported yet
        return hashlib.sha256(content).hexdigest(), ()
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = node.module or ""
            imports += [(node.level, f"{package}.{alias.name}".strip(".")) for alias in node.names]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest(), tuple(imports)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _top_level(name: str) -> list[Path]:
    """Where a top-level module is: its folders, or its file without the suffix. Nothing is imported."""
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            if spec.submodule_search_locations:
                return [_resolved(folder) for folder in spec.submodule_search_locations]
            if spec.origin and spec.origin.endswith(".py"):
                return [_resolved(spec.origin).with_suffix("")]
    return []


def _imported_files(importer: Path, level: int, name: str, own_package: str) -> Iterator[Path]:
    """The file that supplies `name`: the deepest one that its dotted parts lead to."""
    parts = name.split(".")
    if level:
        starts = [importer.parents[level - 1]]
    else:
        top, *parts = parts
        starts = [start for start in _top_level(top) if top == own_package or not is_library(start)]
    for start in starts:
        stems = [start.joinpath(*parts[:depth]) for depth in range(len(parts), -1, -1)]
        files = (file for stem in stems for file in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")))
        if found := next(filter(Path.is_file, files), None):
            yield found


def _all_imported(importer: Path, imports: tuple[tuple[int, str], ...], own_package: str) -> set[Path]:
    return {file for level, name in imports for file in _imported_files(importer, level, name, own_package)}


_all_imported_by_ours = functools.cache(_all_imported)
"""Where our own imports lead does not change while a process runs."""


def digests(modules: Iterable[ModuleType | None]) -> dict[Path, str]:
    """The digest, as it was imported, of each module's file and of every file that those import in turn."""
    given = {path: module for module in modules if module and (path := file_of(module))}
    loaded, found = loaded_modules() | given, {}
    waiting = [(path, module.__name__.partition(".")[0]) for path, module in given.items()]
    while waiting:
        path, package = waiting.pop()
        if path in found:
            continue
        package = "" if is_ours(path) else package
        found[path], imports = _parse(_as_imported(path, loaded.get(path)))
        resolve = _all_imported_by_ours if is_ours(path) else _all_imported
        waiting += [(file, package) for file in resolve(path, imports, package)]
    return found


def digest_at_definition(cls: type) -> str | None:
    """Of the file that defined a class. It differs from `digests` if the class has outlived a reload."""
    return _parse(_defined_by[cls])[0] if cls in _defined_by else None


def digest_on_disk(path: Path) -> str:
    return _parse(_on_disk(path))[0]


def forget_if_edited(module: ModuleType) -> bool:
    """If any of the user's files behind a module has changed, unload them all so that they are imported afresh."""
    own = {path: digest for path, digest in digests([module]).items() if not is_ours(path) and not is_library(path)}
    if all(digest == digest_on_disk(path) for path, digest in own.items()):
        return False
    for name, loaded in list(sys.modules.items()):
        if (path := file_of(loaded)) in own:
            del sys.modules[name]
            # Python's own cache misses an edit that keeps the size and the second.
            Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
    importlib.invalidate_caches()
    return True
