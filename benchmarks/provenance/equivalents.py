"""Digests that stand for earlier ones, because `--accept-changes` said that the change was harmless.

A run translates every digest before it compares it, stores it, or puts it in a cache's key. So accepted rows, their
caches, and the rows that are added later all go by the same digests.
"""

from pathlib import Path
from typing import TypeVar

import attrs

from memops.files.storage import read_json, write_json

from ..support.damaged_files import read_or_discard
from .parts import Part

Digest = TypeVar("Digest", str, str | None)
_FILE = "accepted.json"
UNRECORDED = ""
"""What a hub revision stands for in a folder that was begun before revisions were recorded."""


@attrs.frozen
class Equivalents:
    stands_for: dict[str, str] = attrs.field(factory=dict)

    @classmethod
    def load(cls, out: Path) -> "Equivalents":
        return cls(read_or_discard(out / _FILE, read_json) or {})

    def save(self, out: Path) -> None:
        if self.stands_for:
            write_json(out / _FILE, self.stands_for)

    def of(self, digest: Digest) -> Digest:
        return digest if digest is None else self.stands_for.get(digest, digest)

    def joined(self, new: str, old: str) -> "Equivalents":
        """Let `new` stand for `old`. If it stands for another digest already, `old` now does so too."""
        kept, replaced = (self.of(new), self.of(old)) if new in self.stands_for else (self.of(old), new)
        if kept == replaced:
            return self
        others = {digest: kept if target == replaced else target for digest, target in self.stands_for.items()}
        return Equivalents(others | {replaced: kept})

    def translated(self, part: Part) -> Part:
        return attrs.evolve(part, source=self.of(part.source), weights=self.of(part.weights))

    def key(self, part: Part) -> str:
        """Return the key of a translated part in the caches."""
        revisions = {hub_id: self.of(commit) for hub_id, commit in (part.revisions or {}).items()}
        return attrs.evolve(part, revisions=revisions).key
