"""Imports `backbones`, `teachers` and `benchmarks`, even where a host project has packages of those names."""

import importlib
import importlib.util
import pkgutil
import sys
from pathlib import Path
from types import ModuleType

_ROOT = Path(__file__).resolve().parent.parent
# This makes the module a package whose children are the folders beside `memops`.
__path__ = [str(_ROOT)]
_prefixes: dict[str, str] = {}


def _means_ours(top: str) -> bool:
    """Tell whether each of our modules in the package `top` is the one that its plain name finds.

    The packages are namespaces, so another clone or a host's folder of that name may add to them.
    """
    spec = importlib.util.find_spec(top)
    folders = [Path(folder).resolve() for folder in (spec and spec.submodule_search_locations) or ()]
    if _ROOT / top not in folders:
        return False
    earlier = folders[: folders.index(_ROOT / top)]
    theirs = {module.name for module in pkgutil.iter_modules(map(str, earlier))}
    return not any(module.name in theirs for module in pkgutil.iter_modules([str(_ROOT / top)]))


def load(name: str) -> ModuleType:
    """Import one of our modules: by its plain name if that means ours, and otherwise as a child of this one."""
    top = name.partition(".")[0]
    if top not in _prefixes:  # decided once, since two names for one file would import it twice
        _prefixes[top] = "" if _means_ours(top) else f"{__name__}."
    return importlib.import_module(_prefixes[top] + name)


def main() -> int:
    """The `memops-mind` command."""
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` does, so that --plugin finds the user's modules
    return load("benchmarks.mind.cli").main()
