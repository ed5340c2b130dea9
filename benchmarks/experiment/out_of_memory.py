"""What to lower when a GPU runs out of memory. The first settings named leave the folder's work as it is."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from memops import MemopsError

from ..planning.spec import Spec
from .row_folder import RowFolder

_CAUSE = "the GPU ran out of memory"
_IN_A_NEW_FOLDER = "in a new --out, lower model.size, model.chunk or model.memory_frames"


def in_training(spec: Spec) -> list[str]:
    train = spec.train
    at_once = min(train.micro_batch, train.batch)
    remedies = [f"--set train.micro_batch={at_once // 2}"] if at_once > 1 else []
    return remedies + ([] if train.recompute else ["--set train.recompute=true"])


def in_generation(spec: Spec) -> list[str]:
    return [f"--set run.batch={spec.run.batch // 2}"] if spec.run.batch > 1 else []


def _is_the_cause(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, torch.cuda.OutOfMemoryError) or _is_the_cause(error.__cause__))


@contextmanager
def explained(stage: str, remedies: list[str]) -> Iterator[None]:
    """Turn the allocator's error into one that names the `stage`, and the settings to change."""
    try:
        yield
    except Exception as error:
        if not _is_the_cause(error):
            raise
        again = f"Run the command again with {' or '.join(remedies)}, and it goes on where it stopped. "
        advice = f"{again}Or, {_IN_A_NEW_FOLDER}" if remedies else f"Use a larger GPU or, {_IN_A_NEW_FOLDER}"
        raise MemopsError(f"{_CAUSE} while {stage}. {advice}.") from error


def stopped(folder: RowFolder) -> bool:
    """Tell whether this is what a row's last attempt ended in."""
    return folder.error.exists() and folder.error.read_text(encoding="utf-8").startswith(_CAUSE)
