"""A bounded cache policy costs at block 1,000, far past Wan's 1,024 positions, what it does at block 20."""

import gc
import tracemalloc
from collections.abc import Callable
from typing import Any

import pytest
import torch

from memops import CausalModel, CausalRollout, create_policy, seeds
from memops.causal.model import CausalConfig
from memops.causal.sampler import FewSteps
from memops.config import Choice

EARLY, LATE = 20, 1000
_BACKBONE = {"width": 64, "ffn_width": 128, "heads": 2, "layers": 2, "text_width": 16, "text_tokens": 8}
_CONFIG = CausalConfig(backbone=_BACKBONE, codec=Choice("wan"), size=(64, 96), sampler=FewSteps(steps=1))
"""So small a model, and one step, leave any growing cost of the cache nowhere to hide."""


def _bytes_held() -> int:
    """Count every live tensor's storage, and Python's own objects since tracing began."""
    gc.collect()
    storages = [each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor]
    tensors = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    del storages
    return tensors + tracemalloc.get_traced_memory()[0]


@pytest.mark.parametrize(
    "policy", ["window", "sink", "uniform", "rolling-sink", "infinity-rope", "deep-forcing", "memflow"]
)
def test_a_long_video(race: Callable[..., list[Any]], figure: Callable[[str], None], policy: str) -> None:
    with seeds.seeded("causal"):
        model, text = CausalModel(_CONFIG), torch.randn(1, 8, 16)

    def after(blocks: int) -> tuple[CausalRollout, int]:
        before = _bytes_held()
        rollout = CausalRollout(model, create_policy(policy, budget=9), text=text)
        for _ in range(blocks):
            rollout.step()
        return rollout, _bytes_held() - before

    after(EARLY)  # whatever is built on first use
    tracemalloc.start()
    (early, early_bytes), (late, late_bytes) = after(EARLY), after(LATE)
    tracemalloc.stop()
    race(f"{policy}, from block {LATE:,}", late.step, {f"from block {EARLY}": early.step}, rounds=30)
    figure(f"{policy}: {late_bytes / 1e3:.0f} kB held at block {LATE:,}, and {early_bytes / 1e3:.0f} at block {EARLY}")
    assert late_bytes < 1.1 * early_bytes
