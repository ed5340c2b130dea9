"""The format of `results.json`, and what each metric is called."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs

from memops import MemopsError
from memops.errors import one_line
from memops.storage import check_format, read_json

FORMAT = 1
MAX_BYTES = 2**30
Results = dict[str, Any]
Row = dict[str, Any]

PERSPECTIVES = {"1st": "first person", "3rd": "third person"}
TESTS = {"mem_test": "Memory test", "action_space_test": "Action-space test", "mirror_test": "Mirror test"}


@attrs.frozen
class Metric:
    """`estimator` is the key under which a row names the estimator that this metric rests on."""

    title: str
    digits: int
    higher: bool
    estimator: str | None = None


METRICS = {
    "mse": Metric("MSE", 4, False),
    "psnr": Metric("PSNR", 2, True),
    "ssim": Metric("SSIM", 3, True),
    "lpips": Metric("LPIPS", 3, False),
    "dino": Metric("DINOv3", 6, False),
    "rpe_trans": Metric("RPE trans.", 3, False, "estimator"),
    "rpe_rot": Metric("RPE rot.", 2, False, "estimator"),
    "reprojection": Metric("Reproj.", 1, True, "depth_estimator"),
}


def metric(name: str) -> Metric | None:
    """None for the details that only `results.json` holds."""
    return Metric(name, 6, False) if name.startswith("dino[") else METRICS.get(name)


def load(path: Path) -> Results:
    results = read_json(path, MAX_BYTES)
    check_format(results, FORMAT, path)
    return results


@contextmanager
def reading(where: object) -> Iterator[None]:
    """Within this, results that lack a field or have one of the wrong type are bad input."""
    try:
        yield
    except MemopsError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise MemopsError(f"{where}: not whole results ({one_line(error)})") from error


def inside(folder: Path, name: str | None) -> Path | None:
    """The preview that results name, if it is a file in their own `previews` folder."""
    path = (folder / (name or "")).resolve()
    return path if path.parent == folder.resolve() / "previews" and path.is_file() else None


def part(row: Row, test: str) -> Row:
    """A row's metrics, clips and floor in one test."""
    return row if test == "mem_test" else row.get("tests", {}).get(test, {})


def by_name(results: Results, perspective: str, test: str = "mem_test") -> dict[str, list[Row]]:
    """Each name's rows, one a seed, with the best PSNR first and the controls last."""
    groups: dict[str, list[Row]] = {}
    for row in results["rows"]:
        if row["perspective"] == perspective and part(row, test).get("clips"):
            groups.setdefault(row["name"], []).append(row)

    def rank(name: str) -> tuple[bool, float]:
        rows = groups[name]
        return is_control(rows[0]), -sum(part(row, test)["metrics"].get("psnr") or 0 for row in rows) / len(rows)

    return {name: groups[name] for name in sorted(groups, key=rank)}


def is_control(row: Row) -> bool:
    return row.get("kind") == "control"
