"""Check that a cache policy keeps the contract of `CachePolicy`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import attrs
import torch
from torch import Tensor

from .. import seeds
from ..config import structure
from ..errors import MemopsError, one_line
from ..files.state import flatten, unflatten
from ..guards.weights import alike
from ..registry import registry
from ..values import Cameras
from .cache import KVCache
from .policy import CachePolicy
from .trial import LONGEST, Trial
from .views import Candidates, Past

_BUDGETS = (4, 9, 1, 2, 18, 64)
"""The first three that a policy accepts are tried. It may refuse one that is too small for its settings."""
_TRIED = 3
_ROUNDING = 1e-4


@attrs.frozen
class _Subject:
    """A policy's class and settings, and the budgets to try it with."""

    cls: type[CachePolicy]
    config: Any
    budgets: tuple[int, ...]

    def policy(self, budget: int | None = None) -> CachePolicy:
        return self.cls(self.config, budget=budget or self.budgets[0])

    def trial(self, videos: tuple[int, ...] = (0,), **options: Any) -> Trial:
        return Trial(KVCache(self.policy()), videos, **options)

    @property
    def blocks(self) -> int:
        """How many blocks of 2 fill the budget, and then evict several times."""
        return min(self.budgets[0] // 2 + 8, LONGEST // 8)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise MemopsError(fault)


def _close(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=_ROUNDING, atol=_ROUNDING)


@contextmanager
def _situation(trial: Trial, what: str) -> Iterator[None]:
    """Say in an error where it happened."""
    try:
        yield
    except Exception as error:
        where = f"at latent {trial.cache.start}, with a budget of {trial.cache.policy.budget} and {what}"
        raise MemopsError(f"{one_line(error).rstrip('.')} ({where}).") from error


def _lengths(subject: _Subject) -> None:
    """Try short histories, small budgets and blocks of every length, and once go on until the archive overflows."""
    for budget in subject.budgets:
        for first, later in ((3, 3), (1, 1), (1, 2)):
            trial = Trial(KVCache(policy := subject.policy(budget)))
            overflows = budget == subject.budgets[0] and later == 3
            length = min(budget + overflows * policy.archive + 8 * later, LONGEST - 3)
            with _situation(trial, f"blocks of {later}"):
                trial.block(first)
                while trial.cache.start < length:
                    trial.block(later)


def _still_camera(subject: _Subject) -> None:
    trial = subject.trial()
    trial.path = Cameras(trial.path.c2w[:, :1].expand_as(trial.path.c2w), trial.path.intrinsics, trial.path.times)
    with _situation(trial, "a camera that stands still"):
        trial.run(subject.blocks)


def _new_caption(subject: _Subject) -> None:
    trial = subject.trial()
    trial.run(subject.blocks)
    with _situation(trial, "recent latents that a new caption has forgotten"):
        trial.cache.change_caption()
        trial.run(subject.blocks)


def _determinism(subject: _Subject) -> None:
    _require(
        torch.equal(subject.trial().run(subject.blocks), subject.trial().run(subject.blocks)),
        "two equal runs differ. Draw only from the `generator()` of what you are given.",
    )


def _independence(subject: _Subject) -> None:
    videos = (0, 1)
    apart = torch.cat([subject.trial((video,)).run(subject.blocks) for video in videos])
    _require(
        _close(subject.trial(videos).run(subject.blocks), apart),
        "a video depends on the others in its batch. Keep notes in past.state, and nothing on the policy.",
    )


def _resuming(subject: _Subject) -> None:
    trial, resumed = subject.trial(), subject.trial()
    trial.run(subject.blocks)
    resumed.cache.load_state(unflatten(*flatten(trial.cache.state())))
    _require(
        torch.equal(trial.run(subject.blocks), resumed.run(subject.blocks)),
        "a saved cache continues differently. Keep notes in past.state, and nothing on the policy.",
    )


def _visible(past: Past) -> list[Any]:
    return [past.latents, past._frames, past._target]


def _no_edits(subject: _Subject) -> None:
    trial = subject.trial()
    choose = trial.cache.policy.choose

    def watched(past: Past) -> Any:
        before = unflatten(*flatten(_visible(past)))
        chosen = choose(past)
        _require(alike(before, _visible(past)), "choose changed `past` in place. Work on a copy.")
        return chosen

    trial.cache.policy.choose = watched  # type: ignore[method-assign]
    trial.run(subject.blocks)


def _indices_not_places(subject: _Subject) -> None:
    """Until an archive is full, a latent's index equals its place in `past`. So ask again, with every index raised."""
    trial = subject.trial()
    policy, choose = trial.cache.policy, trial.cache.policy.choose
    places: set[int] = set()

    def watched(past: Past) -> Any:
        later = attrs.evolve(past, latents=past.latents + LONGEST, start=past.start + LONGEST, state={})
        with suppress(Exception):  # a policy may rightly count on its sink
            places.update(int(latent) for latent in choose(later) if max(policy.sink, 1) <= latent < len(past))
        return choose(past)

    policy.choose = watched  # type: ignore[method-assign]
    trial.run(subject.blocks)
    _require(
        len(places) <= policy.budget,
        "choose returns places in `past`. Return past.latents[places], which differs once any latent is freed.",
    )


def _any_order(subject: _Subject) -> None:
    trial = subject.trial()
    score = trial.cache.policy.score

    def watched(tokens: Candidates) -> Tensor:
        scores = score(tokens)
        is_random = not torch.equal(scores, score(attrs.evolve(tokens, seed=-1)))
        order = torch.randperm(len(tokens), generator=seeds.generator("order"))
        fields = ("keys", "values", "latents", "cells", "times")
        shuffled = attrs.evolve(tokens, **{name: getattr(tokens, name)[order] for name in fields})
        _require(
            is_random or _close(score(shuffled).double(), scores[order].double()),
            "scores depend on the tokens' order, and they have none. Use tokens.ages, .latents and .cells.",
        )
        return scores

    trial.cache.policy.score = watched  # type: ignore[method-assign]
    trial.run(subject.blocks)


def _bfloat16(subject: _Subject) -> None:
    trial = subject.trial(dtype=torch.bfloat16)
    with _situation(trial, "keys in bfloat16, as public models have them"):
        trial.run(subject.blocks)


def _other_device(subject: _Subject) -> None:
    """Put the keys on the meta device, which stands in for a GPU but has no values to read."""
    if not subject.policy().scores_tokens:
        return
    try:
        subject.trial(device="meta").run(subject.blocks)
    except Exception as error:
        mixed = "device" in str(error) and "cpu" in str(error)
        _require(not mixed, "score makes a tensor on the host, which fails on a GPU. Use device=tokens.keys.device.")


def _newest(subject: _Subject) -> None:
    trial = subject.trial()
    trial.run(subject.blocks)
    for _ in range(subject.blocks):
        newest = trial.cache.start - 1
        trial.block(2)
        if newest in trial.cache.attended()[0]:
            return
    warnings.warn(
        f"{subject.cls.__name__} never attends to the newest latent once its cache is full, so the video will jump "
        "at every block. past.latents is oldest first, and the highest scores stay.",
        stacklevel=3,
    )


_CHECKS: dict[str, Callable[[_Subject], None]] = {
    "still camera": _still_camera,
    "new caption": _new_caption,
    "determinism": _determinism,
    "batch independence": _independence,
    "resuming": _resuming,
    "edits": _no_edits,
    "indices": _indices_not_places,
    "order of tokens": _any_order,
    "bfloat16": _bfloat16,
    "device": _other_device,
    "newest latent": _newest,
}


def _accepted(cls: type[CachePolicy], config: Any, budgets: tuple[int, ...]) -> tuple[int, ...]:
    """Find the budgets that a policy can be built with. If there are none, raise why the first was refused."""
    accepted, refusals = [], []
    for budget in budgets:
        try:
            cls(config, budget=budget).check()
            accepted.append(budget)
        except MemopsError as error:
            refusals.append(error)
    if not accepted:
        raise refusals[0]
    return tuple(accepted[:_TRIED])


def check_policy(policy: str | type[CachePolicy], /, *, budget: int | None = None, **config: Any) -> None:
    """Raise an AssertionError that lists what a cache policy, given by name or class, must fix.

    It is tried with several budgets, or with the one given. It gets a warning if it never attends to the newest latent.
    """
    cls = registry().find("policy", policy) if isinstance(policy, str) else policy
    if not (isinstance(cls, type) and issubclass(cls, CachePolicy)):
        raise MemopsError("check_policy takes a registered name or a subclass of CachePolicy")
    settings: Any = structure(config, cls.Config, cls.__name__)
    faults: dict[str, str] = {}  # each fault, and the first check that met it
    with torch.device("cpu"), seeds.seeded("check"), torch.no_grad():
        try:
            subject = _Subject(cls, settings, _accepted(cls, settings, _BUDGETS if budget is None else (budget,)))
            _lengths(subject)
        except Exception as error:  # every other check would only meet it again
            faults[one_line(error)] = "running"
        else:
            for name, check in _CHECKS.items():
                try:
                    check(subject)
                except Exception as error:
                    faults.setdefault(one_line(error), name)
    if faults:
        lines = [f"- {name}: {fault}" for fault, name in faults.items()]
        raise AssertionError("\n".join([f"{cls.__name__} breaks the policy contract:", *lines]))
