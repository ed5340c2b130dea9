"""Counts the copies to the simulated device, and the moments at which a real one would make the host wait.

A GPU works through a queue, which the host fills ahead of it. The host waits until that queue is empty whenever it
reads a value, needs a size that depends on values, or makes a copy that is not both pinned and `non_blocking`.
"""

import contextlib
import traceback
import warnings
import weakref
from pathlib import Path

import attrs
import torch

aten = torch.ops.aten

_ROOT = Path(__file__).parents[2]
_READS = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.is_nonzero, aten._linalg_check_errors}
_SIZED_BY_VALUES = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_dim, aten.unique_consecutive}
_SIZED_BY_VALUES |= {aten.bincount}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}

_pinned = weakref.WeakSet()
_watching = []


@attrs.define
class Traffic:
    """Each entry names the line of the project that caused it."""

    waits: list[str] = attrs.field(factory=list)
    uploads: list[str] = attrs.field(factory=list)


@contextlib.contextmanager
def watched():
    """Record the traffic of the block. A real GPU tells of waits alone."""
    _watching.append(Traffic())
    try:
        with _told_by_cuda(_watching[-1]) if torch.cuda.is_initialized() else contextlib.nullcontext():
            yield _watching[-1]
    finally:
        _watching.pop()


@contextlib.contextmanager
def _told_by_cuda(traffic):
    def note_wait(message, *_):
        if "called a synchronizing CUDA operation" in str(message):
            traffic.waits.append(_caller())

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note_wait
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def pin_memory(tensor):
    """Stand in for `Tensor.pin_memory`."""
    pinned = tensor.clone()
    _pinned.add(pinned.untyped_storage())
    return pinned


def is_pinned(tensor):
    """Stand in for `Tensor.is_pinned`."""
    return tensor.untyped_storage() in _pinned


def _caller():
    for frame in reversed(traceback.extract_stack()):
        path = Path(frame.filename)
        is_plumbing = path.name in ("traffic.py", "device.py", "transfer.py")
        if path.is_relative_to(_ROOT) and "site-packages" not in path.parts and not is_plumbing:
            return f"{path.relative_to(_ROOT)}:{frame.lineno}"
    return "outside the project"


def _needs_values(func, args, kwargs):
    operation = func.overloadpacket
    if func is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    if operation in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1]):
        return operation is aten.index or args[2].numel() > 1 or args[2].is_cuda  # a mask is filled in place
    return operation in _READS | _SIZED_BY_VALUES


def note(func, args, kwargs, on_host, stays):
    """Count an operation that involves the device. `on_host` are its other tensors; its result `stays` or not."""
    if not _watching:
        return
    operation, sent, queued = func.overloadpacket, [], False
    comes_back = not stays
    if operation is aten._to_copy:
        sent, queued = on_host, kwargs.get("non_blocking", False)
    elif operation is aten.copy_ and on_host:
        comes_back = on_host[0] is args[0]
        sent, queued = [] if comes_back else on_host, kwargs.get("non_blocking") or any(args[2:])
    elif operation in _INDEXING:
        sent = [tensor for tensor in on_host if tensor.ndim]
    blocks = any(not (queued and is_pinned(tensor)) for tensor in sent)
    waits = comes_back or blocks or _needs_values(func, args, kwargs)
    if sent or waits:
        caller = _caller()
        for traffic in _watching:
            traffic.uploads += [caller] * len(sent)
            traffic.waits += [f"{caller} ({operation.__name__})"] * waits
