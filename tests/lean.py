"""Runs in tests leave out four extras, which are most of a short run's time and change no other row's score.

A test that needs one asks for it back, with the fixture `with_charts`, `with_previews`, `with_timing` or
`with_controls`. The cheapest two controls always run.
`python -m lean …` is the command without them, for a process of its own.
"""

import contextlib
import functools
import os
import runpy
import sys
from importlib import metadata
from unittest import mock

from benchmarks.evaluation import timing
from benchmarks.evaluation.controls import CONTROLS
from benchmarks.experiment import row_runner
from benchmarks.importing import motion
from benchmarks.report.charts.drawing import Chart
from benchmarks.report.views import Previews
from memops import sources

_EXTRAS = {
    "charts": (Chart, {"files": lambda _: {"svg": b"<svg/>"}}),
    "previews": (Previews, dict.fromkeys(["of_prediction", "of_truth", "of_sources"], lambda *_: None)),
    "timing": (timing, dict.fromkeys(["chunk_flops", "chunk_repeats"], lambda *_: None)),
    "controls": (row_runner, {"CONTROLS": {name: CONTROLS[name] for name in ("frozen", "codec")}}),
}
"""Where each extra is made, and what stands in for it."""
_REAL = {extra: (owner, {name: getattr(owner, name) for name in names}) for extra, (owner, names) in _EXTRAS.items()}


@contextlib.contextmanager
def _patched(patches):
    with contextlib.ExitStack() as stack:
        for owner, values in patches:
            stack.enter_context(mock.patch.multiple(owner, **values))
        yield


def without_extras():
    return _patched(_EXTRAS.values())


def with_extras(*extras):
    """Bring back those that are named, or all."""
    return _patched(_REAL[extra] for extra in extras or _REAL)


def _until_an_import(search):
    """Remember what a search of the thousands of loaded modules found, for as long as they stay the same."""
    modules, remembered = {}, functools.cache(search)

    def searched(own_package):
        nonlocal modules
        if modules != sys.modules:
            modules = sys.modules.copy()
            remembered.cache_clear()
        return remembered(own_package)

    return searched


def _once_a_clip(doubt):
    """Remember how the poses of a clip on disk compare with its video. Many runs are given the same clips."""
    found = {}

    def doubted(clip):
        if clip.folder is None:
            return doubt(clip)
        if clip.digest not in found:
            found[clip.digest] = doubt(clip)
        return found[clip.digest]

    return doubted


def without_waste():
    """Wait for no disk, and repeat no search whose answer cannot have changed."""
    return _patched(
        [
            (os, {"fsync": lambda _: None}),
            (metadata, {"entry_points": functools.cache(metadata.entry_points)}),
            (sources, {"_loaded_modules": _until_an_import(sources._loaded_modules)}),
            (motion, {"doubt": _once_a_clip(motion.doubt)}),
        ]
    )


if __name__ == "__main__":
    with without_extras(), without_waste():
        runpy.run_module("benchmarks.mind", run_name="__main__")
