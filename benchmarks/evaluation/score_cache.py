"""What has been measured of each video, kept by its content."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from memops.files.storage import read_json, write_json

from ..provenance.fingerprints import fingerprint
from ..support.damaged_files import read_or_discard


class Measurements:
    """The JSON values known of one video, each under a key that says how it was measured. `save` keeps new ones."""

    def __init__(self, folder: Path, *subject: object) -> None:
        self.path = folder / f"{fingerprint(subject)}.json"
        self._values: dict[str, Any] = read_or_discard(self.path, read_json) or {}
        self._changed = False

    def __contains__(self, key: object) -> bool:
        return fingerprint(key) in self._values

    def __getitem__(self, key: object) -> Any:
        return self._values[fingerprint(key)]

    def __setitem__(self, key: object, value: Any) -> None:
        self._values[fingerprint(key)] = value
        self._changed = True

    def get(self, key: object, measure: Callable[[], Any]) -> Any:
        if key not in self:
            self[key] = measure()
        return self[key]

    def save(self) -> None:
        if self._changed:
            write_json(self.path, self._values, indent=None)
            self._changed = False
