"""A simulated `cuda:0`, for a machine with no GPU.

Its tensors report that device, follow CUDA's autocast rules, and raise as CUDA does when devices are mixed. Their
values are computed on the CPU. Under a `Ledger` they have no values, and their bytes and FLOPs are counted.

It leans on private parts of torch, and cannot be wholly undone, so it needs a process of its own.
"""

import contextlib
import ctypes
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo  # it inspects torch.cuda when imported, so that must come before the patches
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from . import rules, traffic

CUDA = torch.device("cuda", 0)
# What C++ is told. Autograd asks for no streams on it, and CUDA's autocast accepts its tensors.
_DISGUISE = torch.device("xla", 0)
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA)

_C10 = Path(torch.__file__).parent / "lib/libc10.so"
_GUARD_TABLE = "_ZN3c104impl26device_guard_impl_registryE"
_XLA_SLOT, _META_SLOT = 9, 14  # in c10::DeviceType


def missing():
    """Why the simulator cannot run here, or None."""
    if torch.cuda.is_available():
        return "this machine has a real GPU, which an empty CUDA_VISIBLE_DEVICES would hide"
    for hook in ("_ensureCUDADeviceGuardSet", "_set_only_lift_cpu_tensors"):
        if not hasattr(torch._C, hook):
            return f"torch {torch.__version__} has no _C.{hook}"
    if not _C10.exists() or not hasattr(ctypes.CDLL(str(_C10)), _GUARD_TABLE):
        return "this build of torch does not expose its table of device guards"
    return None


def _is_gpu(device):
    return isinstance(device, str | torch.device) and torch.device(device).type in (CUDA.type, _DISGUISE.type)


class OnGpu(torch.Tensor):
    """A tensor of the simulated device. `content` holds its values, on the CPU or the meta device."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = CUDA
    is_cuda = True

    def __new__(cls, content, requires_grad=None):
        if requires_grad is not None:  # accelerate remakes a parameter by calling its class
            return torch.nn.Parameter(content, requires_grad)
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            content.shape,
            strides=content.stride(),
            storage_offset=content.storage_offset(),
            dtype=content.dtype,
            device=_DISGUISE,
            _extra_dispatch_keys=_AUTOCAST,
        )
        if content.is_conj():
            torch._C._set_conj(tensor, True)
        if content.is_neg():
            torch._C._set_neg(tensor, True)
        tensor.content = content
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})

    # With these two, Module.to swaps each parameter in place, so it stays the same object, as on CUDA.
    def __tensor_flatten__(self):
        return ["content"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return OnGpu(parts["content"])

    def to(self, *args, **kwargs):
        """A move to the device that it is already on copies nothing."""
        args = [_DISGUISE if _is_gpu(arg) else arg for arg in args]
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = _DISGUISE
        return torch.Tensor.to(self, *args, **kwargs)

    def cuda(self, *args, **kwargs):
        return self

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def __repr__(self):
        return f"OnGpu({self.content!r})"

    def __format__(self, spec):
        return repr(self) if self.ndim else format(self.item(), spec)


class Values:
    """Computes every operation on the CPU."""

    device = torch.device("cpu")

    def compute(self, func, args, kwargs):
        return rules.traits(func).kernel(*args, **kwargs)


_engines = [Values()]


@contextlib.contextmanager
def computed_by(engine):
    """Let `engine` compute the device's operations. Tensors that one engine made are of no use to another."""
    _engines.append(engine)
    try:
        yield engine
    finally:
        _engines.pop()


def _dispatch(func, args, kwargs):
    on_gpu, on_host = [], []

    def unwrap(tensor):
        if isinstance(tensor, OnGpu):
            on_gpu.append(tensor)
            return tensor.content
        on_host.append(tensor)
        return tensor

    bare_args = rules.map_tensors(unwrap, args)
    bare_kwargs = {name: rules.map_tensors(unwrap, value) for name, value in kwargs.items() if name != "non_blocking"}
    destination = kwargs.get("device")
    stays = _is_gpu(destination) if destination is not None else bool(on_gpu)
    if not on_gpu and not stays:
        return func(*args, **kwargs)
    rules.check(func, args, kwargs, on_host)
    traffic.note(func, args, kwargs, on_host, stays)

    engine = _engines[-1]
    if destination is not None and stays:
        bare_kwargs["device"] = engine.device
    result = engine.compute(func, bare_args, bare_kwargs)
    if not stays:
        return result

    traits = rules.traits(func)
    if traits.reshapes_in_place:
        return return_and_correct_aliasing(func, args, kwargs, OnGpu(result))
    if traits.writes:  # it returns the very tensors that it was given
        given = {id(tensor.content): tensor for tensor in on_gpu} | {id(tensor): tensor for tensor in on_host}
        return rules.map_tensors(lambda out: given[id(out)] if id(out) in given else OnGpu(out), result)
    return rules.map_tensors(OnGpu, result)


class _Factories(TorchDispatchMode):
    """Sees the operations that take no tensor of the device, but make one."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


def _nothing(*args, **kwargs):
    return None


_TORCH_CUDA = {
    "is_available": lambda: True,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "device": lambda *_: contextlib.nullcontext(),
    "get_device_name": lambda *_: "simulated GPU",
    "get_device_capability": lambda *_: (8, 9),
    "is_bf16_supported": lambda *_, **__: True,
    "is_current_stream_capturing": lambda: False,
    "get_rng_state": lambda *_: torch.get_rng_state(),
    "set_rng_state": _nothing,
    "manual_seed": _nothing,
    "manual_seed_all": _nothing,
    "_lazy_init": _nothing,
    "set_device": _nothing,
    "synchronize": _nothing,
    "empty_cache": _nothing,
}


def _lend_device_guards():
    """C++ switches device around each operation. Both of our devices borrow a guard that does nothing."""
    torch._C._ensureCUDADeviceGuardSet()
    guards = (ctypes.c_void_p * (_META_SLOT + 1)).in_dll(ctypes.CDLL(str(_C10)), _GUARD_TABLE)
    guards[_XLA_SLOT] = guards[_META_SLOT]


@contextlib.contextmanager
def simulated_gpu():
    """Within this block, the machine has one CUDA device."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **_TORCH_CUDA))
        pinning = {"pin_memory": traffic.pin_memory, "is_pinned": traffic.is_pinned}
        stack.enter_context(mock.patch.multiple(torch.Tensor, **pinning))
        _lend_device_guards()

        # torch.tensor(..., device="cuda") must then build on the host and copy, which the dispatcher sees.
        torch._C._set_only_lift_cpu_tensors(True)
        stack.callback(torch._C._set_only_lift_cpu_tensors, False)

        library = torch.library.Library("aten", "IMPL")
        stack.callback(library._destroy)
        library.impl("scaled_dot_product_attention", rules.fused_attention, "AutogradXLA")

        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(_Factories())
        yield CUDA
