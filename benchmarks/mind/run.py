"""Train, roll out, score and report."""

from argparse import Namespace
from contextlib import ExitStack
from typing import Any

from memops import MemopsError
from memops.registry import registry
from memops.storage import read_json

from ..evaluation import views
from ..experiment import jobs, preflight, request, results, teaching, workspace
from ..experiment.experiment import Experiment
from ..experiment.presets import ABLATIONS
from ..experiment.progress import say
from ..experiment.rows import parse
from ..report import publish
from ..training.cluster import Cluster


def _failures(experiment: Experiment, swapped: bool) -> list[dict[str, Any]]:
    failures: list[dict[str, Any]] = []
    failures += [{"name": name, "error": " ".join(registry().faults)} for name in experiment.request.lost]
    for row in (row for group in jobs.groups(experiment, swapped) for row in group):
        if not (row.folder(experiment.out) / "row.json").exists():
            path = row.folder(experiment.out) / "error.txt"
            error = path.read_text(encoding="utf-8").partition("\n")[0] if path.exists() else "it did not finish"
            failures.append({"name": row.label, "seed": row.seed, "error": error})
    return failures


def _publish(experiment: Experiment, swapped: bool) -> int:
    """The table has every row that this folder has finished, in this command or an earlier one."""
    out, settings, data = experiment.out, experiment.settings, experiment.data
    paths = [*out.glob("rows/*/seed-*/row.json"), *out.glob("rows/*/seed-*/swapped/row.json")]
    rows = sorted(map(read_json, paths), key=lambda row: (row["kind"] == "control", row["name"], row["seed"]))
    ablations = {}
    for name, texts in ABLATIONS.items() if not experiment.request.checkpoint else ():
        if set(names := [parse(text, settings).name for text in texts]) <= {row["name"] for row in rows}:
            ablations[name] = list(dict.fromkeys(names))
    failures = _failures(experiment, swapped)
    shown = {data.perspective: views.describe(out, data, settings.score)}
    shared = results.protocol(settings, [data], trained=True)
    publish.publish(out, results.assemble(shared, rows, shown, settings, ablations=ablations, failures=failures))
    for failure in failures:
        say(f"error: no score for '{failure['name']}': {failure['error']}")
    return int(bool(failures or registry().faults))


def main(args: Namespace) -> int:
    asked = request.read(args)
    cluster = Cluster()
    if args.jobs > 1 and cluster.size > 1:
        raise MemopsError("--jobs starts its own processes. Use it or torchrun, not both.")
    if args.swapped and len(asked.data.tests["mem_test"]) < 2:
        raise MemopsError("--swapped needs at least two test clips")
    for fault in registry().faults:
        say(f"error: {fault}")
    experiment = Experiment(asked, cluster)
    with ExitStack() as held:
        with cluster.together():
            if cluster.is_main:
                held.enter_context(workspace.locked(asked.out))
                workspace.check_unchanged(asked.out, asked.identity)
                say(
                    f"{asked.data.label}, {asked.data.perspective} person, preset {asked.settings.preset} → {asked.out}"
                )
                preflight.check(experiment)
                workspace.claim(asked.out, asked.identity)
                if asked.teacher:
                    teaching.remember(asked.teacher, asked.out)
        experiment.fill_caches()
        if args.jobs > 1:
            jobs.run_side_by_side(args)
        else:
            jobs.use_threads(asked.settings.run.threads)
            for rows in jobs.groups(experiment, args.swapped):
                jobs.run_group(experiment, rows)
        return _publish(experiment, args.swapped) if cluster.is_main else 0
