"""The device, and the processes that share one model's training."""

import functools
import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from memops.errors import MemopsError, one_line
from memops.nn.learner import Learner

from ..support.messages import log
from .acceleration import ready_for_training
from .config import TrainConfig

T = TypeVar("T")
_LONGEST_WAIT = timedelta(hours=12)
"""A process may wait while another rolls out a long clip."""


def choose_device(name: str | None) -> torch.device:
    """The device of that name if it works, or by default the best that the machine has."""
    if name is None:
        return torch.device(
            "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        )
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except Exception as error:  # torch raises another type for each kind of device
        raise MemopsError(f"--device {name} cannot be used ({one_line(error)[:120]}). Try cpu, cuda or mps.") from None
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # autocast, the allocator and child estimators all follow the current GPU
    return device


class Cluster:
    """The processes that `torchrun` or `accelerate launch` started, or just this one."""

    def __init__(self, device: str | None = None, worker: int | None = None) -> None:
        """Unless `device` names one, a `worker` takes the GPU of its number, counted round the machine's."""
        self.device = choose_device(device)
        self.rank, self.size = 0, int(os.environ.get("WORLD_SIZE", 1))
        self.in_step = False
        """Whether the latest failure reached every process, so that they can go on to other work."""
        if self.size > 1 and self.device.type not in ("cuda", "cpu"):
            raise MemopsError(f"several processes cannot train on {self.device}. Use one, or add --device cpu.")
        if self.size > 1:
            self.rank = self.accelerator.process_index
        if self.device.type != "cuda":
            return
        if self.size > 1:
            self.device = self.accelerator.device
        elif self.device.index is None:
            self.device = torch.device("cuda", (worker or 0) % torch.cuda.device_count())
        torch.cuda.set_device(self.device)

    @functools.cached_property
    def accelerator(self) -> Any:
        """Only several processes need it. It is one for the whole process, which a host's own may have claimed."""
        from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs

        on_cuda = self.device.type == "cuda"
        backend = "nccl" if on_cuda and torch.distributed.is_nccl_available() else "gloo"
        handlers = [
            DistributedDataParallelKwargs(find_unused_parameters=True),
            InitProcessGroupKwargs(backend=backend, timeout=_LONGEST_WAIT),
        ]
        return Accelerator(cpu=not on_cuda, kwargs_handlers=handlers)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's part of some work."""
        return items[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Every process's value. It returns when all have come this far."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        torch.distributed.all_gather_object(values, value)
        return values

    def sum(self, numbers: Sequence[float]) -> list[float]:
        total = torch.tensor(numbers, dtype=torch.float64)
        return (total if self.size == 1 else self.accelerator.reduce(total.to(self.device), "sum")).tolist()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all processes to finish the block. If it fails in one, it fails in all."""
        self.in_step = False
        try:
            yield
        except Exception as error:
            if self.size > 1:  # the others may take hours to get here
                log.error(f"in process {self.rank}: {one_line(error)}", extra={"from_any_process": True})
            self.gather(one_line(error))
            self.in_step = True
            raise
        if faults := [fault for fault in self.gather("") if fault]:
            self.in_step = True
            raise MemopsError(faults[0])

    def prepare(self, learner: Learner, config: TrainConfig) -> nn.Module:
        """The module to call. Build optimisers after this, since sharding replaces the parameters."""
        ready_for_training(learner.model, config, self.device)
        if self.size == 1:
            return learner.to(self.device)
        if config.parallel == "ddp":
            return self.accelerator.prepare_model(learner.to(self.device), device_placement=False)

        # accelerate's own FSDP plugin silently gives DDP on a CPU.
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(self.device.type, (self.size,))
        policy = MixedPrecisionPolicy(cast_forward_inputs=False)
        # The memory calls the patch embedding directly, so both stay in the root's group.
        for module in (*learner.model.backbone.repeated_blocks(), learner):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        return learner

    def unsharded(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors in full for the main process, and none for the others. Every process must call this."""
        kept = {}
        for name, tensor in tensors.items():
            is_sharded = hasattr(tensor, "full_tensor")
            full = tensor.full_tensor() if is_sharded else tensor  # type: ignore[attr-defined]
            if self.is_main:
                kept[name] = full.cpu() if is_sharded else full
        return kept

    def release(self) -> None:
        """Give back the device memory of models that are no longer in use."""
        if self.size > 1:
            self.accelerator.free_memory()  # it holds every model that it has prepared
        if self.device.type != "cpu":
            gc.collect()  # a block that is recomputed or sharded refers to itself
            torch.cuda.empty_cache()


def placed_like(parameter: Any, tensor: Tensor) -> Tensor:
    """A whole tensor, placed and sharded as `parameter` is."""
    if not hasattr(parameter, "full_tensor"):
        return tensor.to(parameter.device, copy=True)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.to(parameter.device), parameter.device_mesh, parameter.placements)
