"""Python processes that start warm, for tests that need a process but are not about a cold start.

Each is a fork of a server that has spent its seconds on importing the command and its libraries, and has run
nothing. Where there is no fork, as on Windows, it starts cold.
"""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from threadpoolctl import threadpool_limits

_IMPORTED = [
    "benchmarks.mind.cli",
    "benchmarks.mind.run",
    "memops.builtin",
    "backbones.wan",
    "diffusers.models.transformers.transformer_wan",
    "diffusers.pipelines.wan.pipeline_wan",
    "scipy.signal",
    "pytest",
]
_OURS = ("memops", "backbones", "teachers", "benchmarks")
_MOST_SECONDS = 500
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_ROOT = Path(__file__).parent.parent
_context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
_context.set_forkserver_preload(_IMPORTED)


def collect_garbage_seldom():
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def _be_python(words, cwd, env, log, other_copy):
    collect_garbage_seldom()
    gc.freeze()  # or each collection would copy the server's pages
    torch.set_num_threads(1)
    threadpool_limits(1)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = [str(cwd), *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    if other_copy:
        for name in [name for name in sys.modules if name.partition(".")[0] in _OURS]:
            del sys.modules[name]
    if log:
        with log.open("ab") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())

    flag, program, *arguments = words
    sys.argv = [flag, *arguments]
    if flag == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {"__name__": "__main__"})


def start(*words, cwd=_ROOT, env=None, log=None, other_copy=False):
    """Start `python -m MODULE …` or `python -c SCRIPT …`, with `env` added to ours. Return its `Process`.

    With `other_copy`, it imports memops afresh, from wherever `cwd` and `env` lead.
    """
    assert words[0] in ("-m", "-c")
    order = [str(word) for word in words], cwd, os.environ | (env or {}), log, other_copy
    process = _context.Process(target=_be_python, args=order)
    with mock.patch.dict(os.environ, PYTHONPATH=str(_ROOT)):  # for the server, which the first process starts
        process.start()
    return process


def run(*words, **options):
    """Run such a process to its end, which must be a success. Return all that it printed."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        process = start(*words, log=log, **options)
        process.join(_MOST_SECONDS)
        process.terminate()
        printed = log.read_text(encoding="utf-8", errors="replace")
    assert process.exitcode == 0, printed
    return printed
