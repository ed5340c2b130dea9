"""At full size, with a whole MIND clip as history, `gim` fits the card that its preset is for.

benchmarks/speed/test_gpu_memory.py counts every built-in memory.
"""

import pytest

from .count import GB, count

pytestmark = pytest.mark.usefixtures("simulated_only")


def over(costs, limit):
    return {memory: round(cost.peak_bytes / GB, 1) for memory, cost in costs.items() if cost.peak_bytes > limit * GB}


def test_the_paper_preset_trains_on_an_80_gb_card_and_generates_on_a_24_gb_one():
    steps, chunks = count("paper", ["gim"])
    assert (over(steps, 72), over(chunks, 14)) == ({}, {})
    # Wan's 1.4 billion weights, their gradients and two moments, in float32, are the least that it can take.
    assert min(cost.peak_bytes for cost in steps.values()) > 4 * 4 * 1.4 * GB


def test_the_gpu_preset_trains_on_a_24_gb_card():
    steps, _ = count("gpu", ["gim"], chunks=False)
    assert over(steps, 14) == {}
