"""A folder's results: every row that it has finished, in this run or an earlier one, unless that row is stale."""

from collections.abc import Sequence

import attrs

from memops import MemopsError
from memops.errors import one_line
from memops.registry import registry

from ..datasets.base import MEMORY_TEST
from ..planning.presets import ABLATIONS
from ..planning.resolver import choose
from ..planning.rows import PlannedRow, parse
from ..provenance.parts import Provenance
from ..report import results
from ..report.results import Absence, Results
from ..report.summary import Truths
from ..report.views import Previews
from . import protocol, row_results, staleness
from .row_folder import RowFolder
from .run_state import Experiment


def _asked_for(experiment: Experiment, row: PlannedRow) -> results.Row | Absence:
    folder = RowFolder(row.folder(experiment.out))
    if folder.error.exists():
        return Absence(row.label, folder.error.read_text(encoding="utf-8").partition("\n")[0], row.seed)
    entry = folder.result()
    if entry is None:
        return Absence(row.label, "it did not finish", row.seed)
    if entry.provenance != experiment.provenance(row):  # another process loaded another version of a plugin
        return Absence(row.label, "its code changed while it ran. Run the same command again.", row.seed)
    return entry


def _unrecorded(experiment: Experiment, entry: results.Row) -> Provenance:
    """Return today's provenance of a row from a version that recorded none."""
    spec = experiment.spec
    teacher = choose(spec.components, "teacher", entry.teacher, spec.teacher.config) if entry.teacher else None
    memory = entry.memory and choose(spec.components, "memory", entry.memory.name, entry.memory.config)
    row = PlannedRow(entry.name, memory, tuple(entry.objectives or ()), teacher, entry.seed)
    return experiment.provenance(row)


def _earlier(experiment: Experiment, entry: results.Row, home: RowFolder) -> results.Row | Absence:
    """A row that this run did not ask for: scored again from its videos, if it is still what it says."""
    try:
        recorded = experiment.lineage.recorded(home)
        now = _unrecorded(experiment, entry) if recorded is None else experiment.lineage.today(recorded)
        if found := staleness.changes_since(experiment, home, now):
            return Absence(entry.name, f"{staleness.in_words(found)} Ask for this row to make it anew.", entry.seed)
        home.save_provenance(now)
        return row_results.with_scores(experiment, attrs.evolve(entry, provenance=now))
    except MemopsError as error:
        return Absence(entry.name, one_line(error), entry.seed)


def _not_asked_for(experiment: Experiment, asked: Sequence[PlannedRow]) -> list[results.Row | Absence]:
    taken, found = {row.folder(experiment.out) for row in asked}, []
    for home in sorted(experiment.out.glob("rows/*/seed-*")):
        for path in (home, home / "swapped"):
            if path not in taken and (entry := RowFolder(path).result()):
                found.append(_earlier(experiment, entry, RowFolder(home)))
    return found


def _ablations(experiment: Experiment, present: set[str]) -> dict[str, list[str]]:
    """The paper's tables that have all of their rows."""
    if experiment.plan.checkpoint:
        return {}
    tables = {name: [parse(text, experiment.spec).name for text in texts] for name, texts in ABLATIONS.items()}
    return {name: list(dict.fromkeys(names)) for name, names in tables.items() if present.issuperset(names)}


def collect(experiment: Experiment, asked: Sequence[PlannedRow]) -> Results:
    """The rows come in the order that they were asked for, and then earlier ones, with the controls last."""
    spec, splits, scorer = experiment.spec, experiment.splits, experiment.scorer
    current = [_asked_for(experiment, row) for row in asked]
    earlier = _not_asked_for(experiment, asked)
    entries = [entry for entry in (*current, *earlier) if isinstance(entry, results.Row)]
    entries.sort(key=lambda entry: entry.is_control)
    truths = Truths(splits.tests, scorer)

    shared = protocol.scoring_protocol(spec, [splits], scorer)
    shared["sources"]["data set"] = experiment.lineage.shared["data set"].source
    if any(entry.memory for entry in entries):
        shared |= protocol.training_protocol(spec)
        shared["sources"] |= {role: part.source for role, part in experiment.lineage.shared.items() if part.source}
    elif any(entry.policy for entry in entries):
        shared["model"] = {"memory_frames": spec.model.memory_frames}
    found = protocol.new_results(spec, shared, [], experiment.cluster.device)
    found.rows = [row for entry in entries for row in truths.by_task(entry)]
    found.columns = scorer.columns
    found.views = {splits.perspective: Previews(experiment.out, scorer).views(splits.tests[MEMORY_TEST])}
    found.ablations = _ablations(experiment, {entry.name for entry in entries})
    found.failures = [Absence(name, " ".join(registry().faults)) for name in experiment.plan.lost]
    found.failures += [entry for entry in current if isinstance(entry, Absence)]
    found.stale = [entry for entry in earlier if isinstance(entry, Absence)] or None
    validation = ["These are the validation clips, which are there for tuning."] if spec.world.validation else []
    found.notes = [*validation, *experiment.plan.skipped] or None
    return found
