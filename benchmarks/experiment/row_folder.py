"""A row's folder: what its work rests on, and what becomes of it when that changes."""

from itertools import count
from pathlib import Path

import attrs

from memops.config import structure, unstructure
from memops.storage import read_json, write_json

from ..provenance.digests import weights_digest
from ..provenance.parts import Provenance, changes
from ..report import results
from ..support.damaged_files import read_or_discard
from ..support.messages import log
from ..training.loop import Record

ACCEPT_HINT = "If that is harmless, add --accept-changes."
_SIGNS_OF_WORK = ("spec.json", "row.json", "checkpoint", "notes")


@attrs.frozen
class RowFolder:
    path: Path

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint"

    @property
    def snapshot(self) -> Path:
        return self.path / "snapshot.safetensors"

    @property
    def error(self) -> Path:
        return self.path / "error.txt"

    @property
    def result_file(self) -> Path:
        return self.path / "row.json"

    def provenance(self) -> Provenance | None:
        return read_or_discard(self.path / "provenance.json", lambda path: structure(read_json(path), Provenance, ""))

    def record(self) -> Record | None:
        return read_or_discard(self.path / "training.json", lambda path: structure(read_json(path), Record, ""))

    def result(self) -> results.Row | None:
        def read(path: Path) -> results.Row:
            return structure(read_json(path, results.MAX_BYTES), results.Row, "")

        return read_or_discard(self.result_file, read)

    def save_provenance(self, provenance: Provenance) -> None:
        write_json(self.path / "provenance.json", unstructure(provenance))

    def save_record(self, record: Record) -> None:
        """Call this once the checkpoint is whole: it marks training as finished."""
        record.weights = weights_digest(self.checkpoint)
        write_json(self.path / "training.json", unstructure(record))

    def save_result(self, row: results.Row) -> None:
        write_json(self.result_file, unstructure(row), indent=None)

    @property
    def is_trained(self) -> bool:
        return self.record() is not None and (self.checkpoint / "config.json").exists()

    def why_stale(self, now: Provenance, accept_changes: bool) -> str | None:
        """Why the work here cannot stand for a row of this provenance, as sentences. None if it can."""
        recorded = self.provenance()
        if recorded is None and not any((self.path / name).exists() for name in _SIGNS_OF_WORK):
            return None
        reasons = [] if recorded is None else changes(recorded, now, ignore_source=True)
        record = self.record()
        if record and record.weights and record.weights != weights_digest(self.checkpoint):
            reasons.append("its checkpoint is not the one that it trained")
        if reasons:
            return f"{'; '.join(reasons)}."
        if accept_changes:
            return None
        reasons = ["it has no record of the code that made it"] if recorded is None else changes(recorded, now)
        return f"{reasons[0]}. {ACCEPT_HINT}" if reasons else None

    def earlier_versions(self) -> list["RowFolder"]:
        """The work that was set aside, newest first."""
        folders = self.path.parent.glob(f"old-*-{self.path.name}")
        return [RowFolder(path) for path in sorted(folders, key=lambda path: (len(path.name), path.name), reverse=True)]

    def _set_aside(self) -> Path:
        names = (self.path.with_name(f"old-{number}-{self.path.name}") for number in count(1))
        return self.path.rename(next(name for name in names if not name.exists()))

    def claim(self, label: str, now: Provenance, accept_changes: bool) -> None:
        """Stale work is set aside, and never deleted. Such work comes back if it has become right again."""
        if reason := self.why_stale(now, accept_changes):
            aside = self._set_aside()
            log.info(f"{label}: starting anew, since {reason} The earlier work is in {aside}.")
        if not self.result_file.exists():
            finished = (folder for folder in self.earlier_versions() if folder.result_file.exists())
            if earlier := next((folder for folder in finished if not folder.why_stale(now, accept_changes)), None):
                if self.path.exists():
                    self._set_aside()
                earlier.path.rename(self.path)
                log.info(f"{label}: taking back the work in {earlier.path}")
        if self.provenance() != now:
            self.save_provenance(now)
