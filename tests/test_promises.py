"""What a release promises: its names, arguments and flags stay, and its files open.

The files in `data/format-1` were written by version 0.1.0. Never write them again: add a folder for a new format.
"""

import inspect
import json
import shutil

import attrs
import pytest
import torch
from helpers import DATA, errors, mind, results
from safetensors.torch import load_file

import memops
from benchmarks.mind import cli
from benchmarks.planning import spec
from memops import Cameras, MemopsError, Rollout, WorldModel, geometry, kv
from memops.registry import registry

FORMAT_1 = DATA / "format-1"


def arguments(name, function):
    """A line an argument, so that adding an optional one breaks no line."""
    yield name
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        shown = one.default.__name__ if inspect.isfunction(one.default) else repr(one.default)
        default = f" = {shown}" * (one.default is not one.empty)
        yield f"{name}({one.name}{f' at {place}' * (one.kind == one.POSITIONAL_OR_KEYWORD)}{default})"


def surface():
    public = {name: getattr(memops, name) for name in memops.__all__ if name not in ("testing", "hookimpl", "harness")}
    public |= {f"harness.{name}": getattr(memops.harness, name) for name in memops.harness.__all__}
    public |= {f"geometry.{name}": getattr(geometry, name) for name in geometry.__all__}
    public |= {f"testing.{name}": getattr(memops.testing, name) for name in memops.testing.__all__}
    public |= {f"kv.{name}": getattr(kv, name) for name in kv.__all__ if name not in memops.__all__}
    for name, thing in public.items():
        yield from [name] if name in ("MemopsError", "Embed") else arguments(name, thing)
        for base in (
            base for base in getattr(thing, "__mro__", ()) if base.__module__.startswith(("memops", "benchmarks"))
        ):
            for key in (key for key in vars(base) if not key.startswith("_")):
                member = getattr(thing, key)
                yield from (
                    arguments(f"{name}.{key}", member)
                    if callable(member) and inspect.isroutine(member)
                    else [f"{name}.{key}"]
                )
    for command in cli.COMMANDS:
        for action in cli.parser(command)._actions[1:]:
            flag = f"{command} {(action.option_strings or [action.dest])[0]}" + " (required)" * action.required
            yield from (f"{flag} {choice}".strip() for choice in action.choices or [""])
    for section, kind in spec.SECTIONS.items():
        yield from (f"--set {section}.{key}" for key in attrs.fields_dict(kind))
    for kind, entries in registry().entries.items():
        for name, entry in entries.items():
            keys = ["", *attrs.fields_dict(entry.load().Config)] if entry.origin == "built-in" else []
            yield from (f"{kind} {name} {key}".strip() for key in keys)


def test_the_public_names_arguments_and_flags_stay():
    pinned, found = set((DATA / "api.txt").read_text().splitlines()), set(surface())
    now_optional = {f"{line} (required)" for line in found}
    assert not pinned - found - now_optional, "these are released, and must keep working"
    assert not found - pinned, "add these to tests/data/api.txt, and to the manual"


@pytest.mark.parametrize("name", ["gim", "ssm", "framepack", "sweep"])
def test_a_format_1_checkpoint_and_rollout_continue_as_they_did(name):
    rollout = Rollout.restore(WorldModel.from_pretrained(FORMAT_1 / name), FORMAT_1 / name / "rollout.safetensors")
    expected = load_file(FORMAT_1 / "expected.safetensors")
    found = rollout.step(Cameras.from_c2w(expected["c2w"])).latents
    torch.testing.assert_close(found, expected[name], atol=1e-4, rtol=1e-4)


def test_format_1_results_open_whole(tmp_path):
    assert mind("report", FORMAT_1 / "results.json", "--out", tmp_path) == 0
    assert results(tmp_path) == results(FORMAT_1)
    assert f"| gim | {results(FORMAT_1)['rows'][0]['metrics']['mse']:.4f} |" in (tmp_path / "tables.md").read_text()


def test_a_newer_format_says_to_upgrade(tmp_path, capsys):
    folder = shutil.copytree(FORMAT_1, tmp_path / "copy")
    for path in (folder / "gim/config.json", folder / "results.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(MemopsError, match=r"format 2 is newer.*Upgrade memops"):
        WorldModel.from_pretrained(folder / "gim")
    assert mind("report", folder) == 2 and "Upgrade memops" in errors(capsys)[0]
