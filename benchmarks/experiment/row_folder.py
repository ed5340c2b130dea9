"""The files in a row's folder."""

import uuid
from itertools import count
from pathlib import Path

import attrs

from memops.config import structure, unstructure
from memops.files.storage import read_json, write_json

from ..provenance.parts import Provenance
from ..provenance.weights import sampled_digest, weights_digest
from ..report import results
from ..support.damaged_files import read_or_discard
from ..training.loop import Record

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

    @property
    def has_work(self) -> bool:
        return any((self.path / name).exists() for name in _SIGNS_OF_WORK)

    @property
    def has_replaced_checkpoint(self) -> bool:
        record = self.record()
        if record is None or record.weights is None:
            return False
        return all(digest(self.checkpoint) != record.weights for digest in (weights_digest, sampled_digest))

    def tracker_id(self) -> str:
        """Return the id under which a tracker resumes this training. Work that starts anew gets another."""
        path = self.path / "tracker.json"
        if read_or_discard(path, read_json) is None:
            write_json(path, {"id": uuid.uuid4().hex})
        return read_json(path)["id"]

    def earlier_versions(self) -> list["RowFolder"]:
        """The work that was set aside, newest first."""
        folders = self.path.parent.glob(f"old-*-{self.path.name}")
        return [RowFolder(path) for path in sorted(folders, key=lambda path: (len(path.name), path.name), reverse=True)]

    def set_aside(self) -> Path:
        """Rename the folder, which is never deleted, and return its new path."""
        names = (self.path.with_name(f"old-{number}-{self.path.name}") for number in count(1))
        return self.path.rename(next(name for name in names if not name.exists()))
