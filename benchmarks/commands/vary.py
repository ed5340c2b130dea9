"""One run for each value of a setting, joined into one table."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from memops import MemopsError

from ..experiment import runner
from ..planning import workspace
from ..planning.plan import Plan, make_plan
from ..planning.request import ITEM, SHORTHANDS, Request, parse_value, setting_key
from ..planning.rows import note, slug
from ..provenance.fingerprints import fingerprint
from ..report import merge, publish
from ..report.results import Results
from ..support.faults import Faults
from ..training.processes import Cluster

MAX_VALUES = 100


def parse(vary: Any) -> tuple[str, list[Any]]:
    """From "KEY=VALUE,VALUE…" or {key: values}."""
    if isinstance(vary, list | tuple) and len(vary) == 1:  # a flag that was given once
        (vary,) = vary
    if isinstance(vary, str):
        key, _, text = vary.partition("=")
        vary = {key: [parse_value(value.strip()) for value in ITEM.findall(text)]}
    if not isinstance(vary, Mapping) or len(vary) != 1:
        raise MemopsError("--vary takes one setting and its values, as in model.memory_frames=2,4,8")
    ((key, given),) = vary.items()
    values = (
        [] if isinstance(given, str) else list({json.dumps(value, default=repr): value for value in given}.values())
    )
    if len(values) < 2:
        raise MemopsError(f"--vary needs at least two values for '{key}', as in model.memory_frames=2,4,8")
    if len(values) > MAX_VALUES:
        raise MemopsError(f"--vary has {len(values):,} values, over the limit of {MAX_VALUES}. Each is a whole run.")
    return setting_key(key), values


def _with_value(request: Request, key: str, value: Any) -> Request:
    """The varied value wins over any other way of setting it."""
    replaced = {option: None for option, setting in SHORTHANDS.items() if setting == key}
    if key == "data.name":
        replaced["data"] = None
    return attrs.evolve(request, vary=None, baseline=None, settings={**request.settings, key: value}, **replaced)  # type: ignore[arg-type]


def plans(request: Request) -> tuple[str, Path, list[Plan]]:
    """The key, the folder of the whole, and a plan for each value. Every value is checked before any is run."""
    key, values = parse(request.vary)
    out = request.out
    if out is None:
        first = make_plan(_with_value(request, key, values[0]))
        out = Path(f"{first.out}-{fingerprint(key)[:6]}")
    labels = [note(key, value.__name__ if isinstance(value, type) else value) for value in values]
    folders = tuple(out / "values" / slug(label) for label in labels)
    found, faults = [], Faults()
    for value, folder in zip(values, folders):
        with faults.caught():
            one = attrs.evolve(_with_value(request, key, value), out=folder, cache=request.cache or out / "cache")
            found.append(make_plan(one, relatives=folders))
    faults.check()
    return key, out, found


def run(request: Request) -> Results:
    key, out, arms = plans(request)
    cluster = Cluster(arms[0].spec.run.device)
    identity = {"command": "run --vary", "key": key}
    with cluster.together():
        if cluster.is_main:
            with workspace.locked(out):
                workspace.claim(out, identity)
    runs = [runner.run(plan) for plan in arms]
    results = merge.merge(runs, vary=key, checked=False)
    results.baseline = request.baseline  # its name holds a value, so it is known only now
    with cluster.together():
        if cluster.is_main:
            with workspace.locked(out):
                merge.copy_previews(runs, out)
                publish.publish(out, results)
    return results
