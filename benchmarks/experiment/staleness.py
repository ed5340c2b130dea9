"""Whether the work in a row's folder still stands for that row, and what becomes of it if not."""

from ..provenance.parts import Changes, Provenance, changes
from ..support.messages import log
from .row_folder import RowFolder
from .run_state import Experiment


def _other_seeds(recorded: Provenance, now: Provenance) -> list[str]:
    pairs = {role: (part.seed, now[role].seed) for role, part in recorded.items() if role in now}
    return [f"{role}.seed: {old} → {new}" for role, (old, new) in pairs.items() if old not in (None, new)]


def changes_since(experiment: Experiment, folder: RowFolder, now: Provenance) -> Changes:
    """List what has changed since the folder's work was done. The work is stale if anything has."""
    recorded = experiment.lineage.recorded(folder)
    if recorded is not None:
        found = changes(recorded, now)
        found.settings += _other_seeds(recorded, now)
    elif folder.has_work and not experiment.plan.request.accept_changes:
        found = Changes(code=list(now))  # with no record of its code, any of it may have changed
    else:
        found = Changes()
    if folder.has_replaced_checkpoint:
        found.weights.append("own checkpoint")
    return found


def in_words(found: Changes) -> str:
    return f"{found}. If that is harmless, add --accept-changes." if found.only_in_code else f"{found}."


def claim(experiment: Experiment, folder: RowFolder, label: str, now: Provenance) -> None:
    """Set stale work aside, take back any that has become right again, and record the row's provenance."""
    if found := changes_since(experiment, folder, now):
        aside = folder.set_aside()
        log.info(f"{label}: starting anew, since {in_words(found)} The earlier work is in {aside}.")
    if not folder.result_file.exists():
        finished = (earlier for earlier in folder.earlier_versions() if earlier.result_file.exists())
        if fresh := next((earlier for earlier in finished if not changes_since(experiment, earlier, now)), None):
            if folder.path.exists():
                folder.set_aside()
            fresh.path.rename(folder.path)
            log.info(f"{label}: taking back the work in {fresh.path}")
    folder.save_provenance(now)
