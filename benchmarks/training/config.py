from typing import Literal

import attrs

from memops import MemopsError
from memops.config import between


@attrs.frozen
class TrainConfig:
    """The defaults are the paper's."""

    steps: int = between(8000, 0)
    batch: int = between(32, 1, 65536)
    micro_batch: int = between(1, 1)
    learning_rate: float = between(1e-5, 0)
    muon_rate: float = between(0.0, 0)
    warmup: float = between(0.0, 0, 1)
    decay: float = between(0.0, 0, 1)
    max_history: int | None = between(None, 1)
    context_dropout: float = between(0.1, 0, 1)
    text_dropout: float = between(0.1, 0, 1)
    replay: float = between(0.0, 0, 1)
    recolour: bool = False
    drift: float = between(0.0, 0)
    noise_shift: float = between(1.0, 1e-3)
    """Training's noise levels have `sampler.shift` times this shift."""
    loss: Literal["velocity", "clean"] = "velocity"
    """Whose squared error is the flow loss. The clean latent's is the velocity's, times σ²."""
    own_history: float = between(0.0, 0, 1)
    """The share of steps in which the model generates the newest chunks of the history itself."""
    own_chunks: int = between(4, 1)
    """The most chunks that it then generates."""
    bfloat16: bool = True
    recompute: bool = True
    parallel: Literal["ddp", "fsdp"] = "ddp"
    save_every: float = between(600.0, 0)

    def __attrs_post_init__(self) -> None:
        if self.parallel == "fsdp" and self.muon_rate:
            raise MemopsError("Muon needs whole matrices, so it cannot be sharded. Set train.muon_rate=0 for fsdp.")

    def rate(self, step: int) -> float:
        """The share of the full learning rate: it rises over `warmup` of the steps, and falls over `decay`."""
        rising, falling = self.warmup * self.steps, self.decay * self.steps
        return min(1.0, (step + 1) / max(rising, 1), (self.steps - step) / max(falling, 1))
