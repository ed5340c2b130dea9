"""The `train` settings."""

from typing import Literal

import attrs

from memops import MemopsError
from memops.config import between


@attrs.frozen
class TrainConfig:
    """The defaults are the paper's."""

    steps: int = between(8000, 0)
    """Steps of the optimiser."""
    batch: int = between(32, 1, 65536)
    """Samples a step, over all processes."""
    micro_batch: int = between(1, 1)
    """Samples that a process computes at once."""
    learning_rate: float = between(1e-5, 0)
    """AdamW's."""
    muon_rate: float = between(0.0, 0)
    """Muon's learning rate, for the hidden matrices. At 0, AdamW takes those too."""
    warmup: float = between(0.0, 0, 1)
    """The share of the steps over which the rates rise from zero."""
    decay: float = between(0.0, 0, 1)
    """The share of the steps over which they fall to zero."""
    max_history: int | None = between(None, 1)
    """The longest history of a sample, in latents."""
    context_dropout: float = between(0.1, 0, 1)
    """The share of steps whose history is one frame."""
    text_dropout: float = between(0.1, 0, 1)
    """The share of samples without their caption."""
    replay: float = between(0.0, 0, 1)
    """The share of samples whose targets are frames of their history."""
    recolour: bool = False
    """Shuffle each sample's colours. It needs latents that are images."""
    drift: float = between(0.0, 0)
    """The largest standard deviation of an error that is added to the newest history."""
    noise_shift: float = between(1.0, 1e-3)
    """Training's noise levels have `sampler.shift` times this shift."""
    loss: Literal["velocity", "clean"] = "velocity"
    """Whose squared error is the flow loss. The clean latent's is the velocity's, times σ²."""
    own_history: float = between(0.0, 0, 1)
    """The share of steps in which the model generates the newest chunks of the history itself."""
    own_chunks: int = between(4, 1)
    """The most chunks that it then generates."""
    bfloat16: bool = True
    """Use autocast on a CUDA GPU, in rollouts too."""
    recompute: bool = True
    """Compute blocks again in the backward pass, instead of holding their activations."""
    compile: bool = False
    """Compile the backbone's blocks for training, with `torch.compile`."""
    parallel: Literal["ddp", "fsdp"] = "ddp"
    """Whether several processes copy the model, or shard it."""
    save_every: float = between(600.0, 0)
    """Seconds between saves, of training and of a rollout."""

    def __attrs_post_init__(self) -> None:
        if self.parallel == "fsdp" and self.muon_rate:
            raise MemopsError("Muon needs whole matrices, so it cannot be sharded. Set train.muon_rate=0 for fsdp.")

    def rate(self, step: int) -> float:
        """The share of the full learning rate: it rises over `warmup` of the steps, and falls over `decay`."""
        rising, falling = self.warmup * self.steps, self.decay * self.steps
        return min(1.0, (step + 1) / max(rising, 1), (self.steps - step) / max(falling, 1))
