"""Run the harness for the rows that the store lacks, and store each as it finishes."""

import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import attrs

from ..experiment.row_folder import RowFolder
from ..support.messages import log
from .store import Store, StoredRow
from .studies import POLICY_PREFIX, Study, memory_row

_POLL_SECONDS = 20
_MINUTES_A_CONTROL = 0.3


def missing(study: Study, store: Store) -> dict[int, list[str]]:
    """List by seed the names of a study's rows that are not stored."""
    by_seed: dict[int, list[str]] = {}
    for name, seed in study.rows():
        if (study.name, name, seed) not in store.rows:
            by_seed.setdefault(seed, []).append(name)
    return dict(sorted(by_seed.items()))


def control_minutes(study: Study) -> float:
    return _MINUTES_A_CONTROL * len(study.controls)


def core_minutes(study: Study, store: Store) -> float:
    names = [name for of_seed in missing(study, store).values() for name in of_seed]
    return sum(_MINUTES_A_CONTROL if name in study.controls else study.minutes for name in names)


def flags(study: Study, names: Sequence[str], seed: int, world_seed: int, footage: Path | None) -> list[str]:
    """Write the harness's flags for some of a study's rows. Controls need no flag, but come only beside a row."""
    names = [name for name in names if name not in study.controls] or [study.rows()[0][0]]
    memories = [asked for asked in study.memories if memory_row(asked) in names]
    policies = [asked for asked in study.policies if POLICY_PREFIX + asked in names]
    words = [*study.flags.split(), "--seed", str(seed)]
    if memories:
        words += ["--memory", ",".join(memories)]
    if policies:
        words += ["--policy", ",".join(policies)]
    if study.on_footage:
        return [*words, "--data", str(footage)]
    return [*words, "--set", f"world.seed={world_seed}"]


@attrs.frozen(kw_only=True)
class Runner:
    """Runs the code in the folder `source`. Each study has a run of the harness in `out`, with its report and log."""

    store: Store
    source: Path
    out: Path
    footage: Path | None
    _stopped: threading.Event = attrs.field(factory=threading.Event, init=False)

    def log_file(self, study: Study) -> Path:
        return self.out / f"{study.name}.log"

    def _collect(self, study: Study) -> None:
        """Store the rows that have finished since the last look."""
        for folder in sorted((self.out / study.name).glob("rows/*/seed-*")):
            row = RowFolder(folder).result()
            if row is not None and (study.name, row.name, row.seed) not in self.store.rows:
                stored = StoredRow.of(study.name, row)
                self.store.add(stored)
                log.info(f"{study.name}: {row.name}, seed {row.seed}: {study.score} {stored.mean(study.score):.2f}")

    def run(self, study: Study, names: Sequence[str], seed: int, jobs: int) -> bool:
        """Make these rows and the study's controls. Tell whether all went well."""
        command = [sys.executable, "-m", "benchmarks.mind", "--device", "cpu", "--jobs", str(jobs)]
        command += flags(study, names, seed, self.store.draw.world_seed, self.footage)
        command += ["--out", str(self.out / study.name)]
        self.out.mkdir(parents=True, exist_ok=True)
        with (
            self.log_file(study).open("ab") as messages,
            subprocess.Popen(command, cwd=self.source, stdout=messages, stderr=messages) as harness,
        ):
            while harness.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    harness.wait(_POLL_SECONDS)
                self._collect(study)
        if harness.returncode and not self._stopped.is_set():
            log.error(f"{study.name} did not finish. {self.log_file(study)} says why.")
        return harness.returncode == 0

    def _finish(self, study: Study, jobs: int) -> bool:
        for seed, names in missing(study, self.store).items():
            if self._stopped.is_set() or not self.run(study, names, seed, jobs):
                return False
        return True

    def finish(self, studies: Sequence[Study], cores: int) -> bool:
        """Make every missing row. Each core takes the next study, and any spare cores share its rows."""
        jobs = max(cores // len(studies), 1)
        with ThreadPoolExecutor(cores) as pool:
            try:
                return all(list(pool.map(lambda study: self._finish(study, jobs), studies)))
            finally:
                self._stopped.set()  # Ctrl-C reaches the running harnesses too, and no other may start
