"""Imports `backbones`, `teachers` and `benchmarks`, even where a host project has packages of those names."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

_ROOT = Path(__file__).resolve().parent.parent
# This makes the module a package whose children are the folders beside `memops`.
__path__ = [str(_ROOT)]
_prefixes: dict[str, str] = {}


def load(name: str) -> ModuleType:
    """One of our modules: by its plain name if that can mean only ours, and otherwise as a child of this one."""
    top = name.partition(".")[0]
    if top not in _prefixes:  # decided once, since two names for one file would import it twice
        spec = importlib.util.find_spec(top)
        found = {Path(folder).resolve() for folder in (spec and spec.submodule_search_locations) or ()}
        _prefixes[top] = "" if found == {_ROOT / top} else f"{__name__}."
    return importlib.import_module(_prefixes[top] + name)


def main() -> int:
    """The `memops-mind` command."""
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` does, so that --plugin finds the user's modules
    return load("benchmarks.mind.cli").main()
