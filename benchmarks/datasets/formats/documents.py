"""JSON and YAML files, as a record for each frame and the values that hold for all of them."""

import gc
import json
import re
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import yaml

from memops import MemopsError
from memops.errors import one_line
from memops.files.storage import MAX_TEXT_BYTES

from . import order
from .text import read_text
from .trajectory import check_count

Record = dict[str, Any]
_YAML = (".yaml", ".yml")
_MAX_YAML_BYTES = 2**20
_NUMBERED_KEY = re.compile(r"[a-z_ -]*([0-9]{1,15})(\.[a-z]+)?")
_NOT_CONTENT = re.compile(r"^(%YAML|```|//)[^\r\n]*", re.MULTILINE)
"""OpenCV's directive, which is not YAML's; a code fence; and a line of comment."""
_USUAL_HOLDERS = ("frames", "camera_path")
_IMAGE_NAMES = ("file_path", "img_name")


@attrs.frozen(eq=False)
class Document:
    """Keys are in lower case. `holder` is the key that the records were under, and `numbers` are their own keys."""

    path: Path
    shared: Record
    records: list[Record] = attrs.field(factory=list)
    holder: str = ""
    numbers: np.ndarray | None = None
    names: list[str] | None = None
    """Each record's image, if all name one."""

    @property
    def first(self) -> Record:
        return self.records[0] if self.records else {}

    def column(self, key: str, *shapes: tuple[int, ...]) -> list[np.ndarray]:
        """Take from each record its numbers under `key`, which must have one of the `shapes`."""
        found = []
        for frame, record in enumerate(self.records):
            values = numbers_in(record.get(key))
            if values is None or values.shape not in shapes:
                wanted = "×".join(map(str, shapes[0]))
                given = f"has {record[key]!r:.60}" if key in record else f"has only {', '.join(record):.80}"
                raise MemopsError(f"{self.path}: frame {frame} needs {wanted} numbers as its '{key}', and {given}")
            found.append(values)
        return found


def is_document(path: Path) -> bool:
    return path.suffix.lower() in (".json", *_YAML)


def numbers_in(value: Any) -> np.ndarray | None:
    """Convert nested lists, a printed matrix, or OpenCV's {rows, cols, data} to an array. Return None for all else."""
    if isinstance(value, dict):
        value = value.get("data")
    if isinstance(value, str):
        value = re.findall(r"[^\s,;\[\]]+", value)
    try:
        return None if value is None else np.array(value, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        return None


def load(path: Path) -> Any:
    """Parse a file. YAML's values come as text, since OpenCV writes tags that only it knows."""
    is_yaml = path.suffix.lower() in _YAML
    text = _NOT_CONTENT.sub("", read_text(path, _MAX_YAML_BYTES if is_yaml else MAX_TEXT_BYTES))
    was_collecting = gc.isenabled()
    gc.disable()  # it would scan every object of torch's again and again, and triple the time for a long path
    try:
        return yaml.load(text, yaml.BaseLoader) if is_yaml else json.loads(text)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise MemopsError(f"{path}: not valid {'YAML' if is_yaml else 'JSON'} ({one_line(error)})") from None
    finally:
        if was_collecting:
            gc.enable()


def _folded(record: Any) -> Record:
    return {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {"": record}


def _series(value: Any) -> list[tuple[int, Any]] | None:
    """Number the records of a list, or sort the values under keys such as "7" or "frame7". Otherwise return None."""
    if isinstance(value, list):
        return list(enumerate(value)) if value and isinstance(value[0], dict) else None
    if not isinstance(value, dict) or not value:
        return None
    numbered = [(int(match[1]), item) for key, item in value.items() if (match := _NUMBERED_KEY.fullmatch(key.lower()))]
    return sorted(numbered, key=lambda pair: pair[0]) if len(numbered) == len(value) else None


def read_document(path: Path, camera: str | None = None) -> Document:
    """Find the records at the top of a file or under one key. `camera` chooses among several such keys."""
    data = load(path)
    shared = _folded(data)
    if own := _series(data):
        shared, found = {}, {"": own}
    else:
        found = {key: series for key, value in shared.items() if (series := _series(value))}
    if not found:
        return Document(path, shared)
    holders = [key for key in (camera, *_USUAL_HOLDERS) if key in found][:1] or list(found)
    if len(holders) > 1:
        raise MemopsError(f"{path}: has several series. Add --camera {'|'.join(holders):.200}.")
    (holder,) = holders
    check_count(len(found[holder]), path)

    numbers = np.array([number for number, _ in found[holder]], dtype=np.float64)
    if (repeats := np.diff(numbers) == 0).any():
        raise MemopsError(f"{path}: has two keys for frame {numbers[repeats.argmax()]:.0f}")
    records = [_folded(item) for _, item in found[holder]]
    for key in _IMAGE_NAMES:
        if all(isinstance(record.get(key), str) for record in records):
            records = order.in_order(records, lambda record: record[key])  # noqa: B023
            return Document(path, shared, records, holder, names=[record[key] for record in records])
    return Document(path, shared, records, holder, numbers if (np.diff(numbers) > 1).any() else None)
