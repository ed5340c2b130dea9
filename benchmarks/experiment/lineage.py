"""A run's provenances, in the digests that its folder goes by: today's, translated by what has been accepted."""

import functools
from collections.abc import Callable

import attrs

from memops import Codec

from ..datasets.base import TRAIN
from ..planning.plan import Plan
from ..planning.rows import PlannedRow
from ..provenance.equivalents import UNRECORDED, Equivalents
from ..provenance.fingerprints import fingerprint
from ..provenance.parts import Part, Provenance, changes, with_downloads
from ..provenance.weights import SAMPLING_VERSIONS, sampled_digest
from .row_folder import RowFolder
from .row_provenance import RowParts, completed


class Lineage:
    def __init__(self, plan: Plan, codec: Codec) -> None:
        self._plan, self._codec = plan, codec
        self._train_hash = plan.splits.hashes().get(TRAIN)
        self._keys: dict[str, str] = {}
        self.parts = RowParts(plan, codec)
        self.equivalents = Equivalents.load(plan.out)
        if plan.request.accept_changes:
            self._accept()

    def _fitted(self, data_source: str | None) -> str:
        """Return the digest that stands for the weights of a codec that is fitted on this run's clips."""
        return fingerprint(self.parts.shared["codec"].weights, (self._train_hash, data_source))

    def _translated(self, provenance: Provenance, equivalents: Equivalents) -> Provenance:
        found = {role: with_downloads(part) for role, part in provenance.items()}
        if "codec" in found and self._plan.fits_codec:
            fitted = self._fitted(equivalents.of(self.parts.shared["data set"].source))
            found["codec"] = attrs.evolve(found["codec"], weights=fitted)
        return {role: equivalents.translated(part) for role, part in found.items()}

    def _comparable(self, stored: Provenance, equivalents: Equivalents) -> Provenance:
        """Complete and translate a stored provenance.

        A fitted codec's weights go by the data set's code, so a change to that alone is not one of weights.
        """
        found = {role: equivalents.translated(part) for role, part in completed(stored).items()}
        if "codec" in stored and stored["codec"].weights == self._fitted(stored["data set"].source):
            today = self._translated(self.parts.shared, equivalents)["codec"]
            found["codec"] = attrs.evolve(found["codec"], weights=today.weights)
        return found

    @property
    def shared(self) -> Provenance:
        """The parts that all memories of the run have in common."""
        return self._translated(self.parts.shared, self.equivalents)

    def of(self, row: PlannedRow) -> Provenance:
        return self._translated(self.parts.of(row), self.equivalents)

    def today(self, recorded: Provenance) -> Provenance:
        """Return the provenance that a row which was not asked for would have, were it made now."""
        return self._translated(self.parts.today(recorded), self.equivalents)

    def recorded(self, folder: RowFolder) -> Provenance | None:
        stored = folder.provenance()
        return stored and self._comparable(stored, self.equivalents)

    def key(self, role: str) -> str | None:
        """Return what stands in the caches' keys for a role: "data set", "codec", "backbone", "teacher" or "depth"."""
        if role == "data set":
            return self.equivalents.of(self.parts.shared[role].source)
        if role in self._keys:
            return self._keys[role]
        raw: Part = self.parts.shared.get(role) or getattr(self.parts, role)
        part = self._translated({role: raw}, self.equivalents)[role]
        if all((part.revisions or {}).values()):  # or else a download may yet change the key
            self._keys[role] = self.equivalents.key(part)
        return self.equivalents.key(part)

    @functools.cached_property
    def _sampled_parts(self) -> RowParts:
        return RowParts(self._plan, self._codec, sampled_digest)

    def _joined(self, recorded: Provenance, describe: Callable[[RowParts], Provenance]) -> Equivalents:
        """Return the equivalents under which today's code is the recorded code."""
        joined, now = self.equivalents, describe(self.parts)
        roles = [role for role in recorded if role in now and recorded[role].name == now[role].name]
        for role in roles:
            if (new := now[role].source) and (old := recorded[role].source):
                joined = joined.joined(new, old)
        if self._plan.identity["version"] not in SAMPLING_VERSIONS:
            return joined

        # Those versions hashed weights in another way, and recorded no revisions. Each old digest is taken up once.
        now, sampled = self._translated(now, joined), self._translated(describe(self._sampled_parts), joined)
        for role in roles:
            new, old = now[role].weights, recorded[role].weights
            if new and old and old == sampled[role].weights and old not in joined.stands_for.values():
                joined = joined.joined(new, old)
            for commit in filter(None, (now[role].revisions or {}).values()):
                joined = joined if recorded[role].revisions else joined.joined(commit, UNRECORDED)
        return joined

    def _accept_row(self, home: RowFolder, asked: PlannedRow | None) -> None:
        """Take up the row's newest finished work that differs from today's in code alone, or else its current work."""
        finished = [folder for folder in home.earlier_versions() if folder.result_file.exists()]
        for folder in [home] if home.result_file.exists() else [*finished, home]:
            if (stored := folder.provenance()) is None:
                continue
            recorded = completed(stored)

            def describe(parts: RowParts, recorded: Provenance = recorded) -> Provenance:
                return parts.of(asked) if asked else parts.today(recorded)

            joined = self._joined(recorded, describe)
            then = self._comparable(stored, joined)
            if not changes(then, self._translated(describe(self.parts), joined), ignore_source=True):
                self.equivalents = joined
                return

    def _accept(self) -> None:
        """Let today's code stand for that of each row. The newest goes first, since the caches hold its keys."""
        out = self._plan.out
        asked = {row.home(out): row for row in self._plan.rows}
        for path in sorted(out.glob("rows/*/seed-*"), key=lambda path: path.stat().st_mtime, reverse=True):
            self._accept_row(RowFolder(path), asked.get(path))
