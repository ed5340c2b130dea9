"""Randomness that depends on what it is for, and not on what ran before it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive(*keys: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:7], "big")


def generator(*keys: object) -> torch.Generator:
    """A CPU generator, so that every device draws the same numbers."""
    return torch.Generator().manual_seed(derive(*keys))


@contextmanager
def seeded(*keys: object) -> Iterator[None]:
    """Seed the global CPU generator, which modules initialise from, and restore it afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive(*keys))
        yield
