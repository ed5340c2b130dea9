"""The cache of one video, for a policy that chooses whole latents."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import MemopsError
from ..files.state import size_in_bytes
from ..nn.transfer import upload
from ..values import Frames
from .policy import CachePolicy
from .rotation import Shift
from .store import KEYS, VALUES, Attention, Block, Store
from .views import Held, Past, Usage


class Entry(NamedTuple):
    """A latent, and the time position at which it is attended to."""

    latent: int
    time: int


def _whole_numbers(answer: Any, method: str) -> list[int]:
    """Read a policy's answer: a tensor or an array of one axis, or any iterable of whole numbers."""
    try:
        items = answer.tolist() if hasattr(answer, "tolist") else answer
        numbers = [item.item() if hasattr(item, "item") else item for item in items]
    except (TypeError, RuntimeError, ValueError):
        raise MemopsError(f"{method} must return a list or a tensor [K] of indices, not {answer!r}") from None
    if wrong := [number for number in numbers if type(number) is not int]:
        hint = " For a mask, return past.latents[mask]." if isinstance(wrong[0], bool) else ""
        raise MemopsError(f"{method} must return whole numbers, along one axis, not {wrong[0]!r}.{hint}")
    return numbers


def _require_held(latents: list[int], held: list[int], method: str) -> None:
    if missing := sorted(set(latents) - set(held)):
        raise MemopsError(
            f"{method} returned latent {missing[0]}, which is not held. Return values of past.latents, not places "
            "in it. A latent that a block did not attend to is freed, unless `archive` has room for it."
        )


class LatentStore(Store):
    """Each slot of the buffer has one `Entry`. A held latent that is in no slot at its own time is set `aside`."""

    def __init__(self, policy: CachePolicy, buffer: Tensor, tokens_a_latent: int, shift: Shift | None) -> None:
        super().__init__(policy, buffer, tokens_a_latent, shift)
        self.slots: list[Entry] = []
        self.aside: dict[int, Tensor] = {}
        self.latents: list[int] = []
        self.frames: Frames | None = None
        self.notes: dict[str, Any] = {}
        self.chosen: list[int] = []
        self._labels: dict[str, Tensor] | None = None

    @property
    def filled(self) -> int:
        return len(self.slots)

    @property
    def _on_host(self) -> bool:
        return self.policy.archive > 0 and self.policy.archive_on_host

    def begin(self, block: Block) -> None:
        wanted, kept = self._decide(block) if self.latents else ([], [])
        self._hold_only(kept)
        self._arrange(wanted)
        self.chosen = [entry.latent for entry in wanted]

    def _decide(self, block: Block) -> tuple[list[Entry], list[int]]:
        """Ask the policy what to attend to and what to hold, and check its answers."""
        policy, name = self.policy, type(self.policy).__name__
        past = Past(
            latents=torch.tensor(self.latents, device="cpu"),
            start=block.start,
            block=block.latents,
            new_caption=block.new_caption,
            state=self.notes,
            seed=block.seed,
            frames=self.frames,
            target=block.cameras,
        )
        chosen = _whole_numbers(policy.choose(past), f"{name}.choose")
        _require_held(chosen, self.latents, f"{name}.choose")
        if policy.bounded and len(chosen) > policy.budget:
            raise MemopsError(f"{name}.choose returned {len(chosen)} latents, and the budget is {policy.budget}")

        times = _whole_numbers(policy.place(past, list(chosen)), f"{name}.place")
        if len(times) != len(chosen) or any(time >= block.start for time in times):
            raise MemopsError(f"{name}.place must return a time before {block.start} for each of {chosen}, not {times}")
        wanted = [Entry(*pair) for pair in zip(chosen, times)]
        if twice := [entry.latent for entry, count in Counter(wanted).items() if count > 1]:
            raise MemopsError(f"{name}.choose returned latent {twice[0]} twice, which would double its weight")

        archived = set(_whole_numbers(policy.keep(past, list(chosen)), f"{name}.keep")) - set(chosen)
        _require_held(list(archived), self.latents, f"{name}.keep")
        if len(archived) > policy.archive:
            raise MemopsError(f"{name}.keep returned {len(archived)} more latents, and `archive` is {policy.archive}")
        return wanted, sorted({*chosen, *archived})

    def _hold_only(self, kept: list[int]) -> None:
        """Free every other latent, except for its slot."""
        remaining = set(kept)
        if self.frames is not None and len(kept) < len(self.latents):
            places = [place for place, latent in enumerate(self.latents) if latent in remaining]
            self.frames = self.frames.take(places) if places else None
        self.aside = {latent: stored for latent, stored in self.aside.items() if latent in remaining}
        self.latents = kept

    def _slot(self, index: int) -> Tensor:
        return self.buffer.narrow(2, index * self.tokens_a_latent, self.tokens_a_latent)

    def _unmoved(self, entry: Entry) -> bool:
        return entry.latent == entry.time or self.shift is None

    def _arrange(self, wanted: list[Entry]) -> None:
        """Make the first slots hold the `wanted`. What is already among them stays where it is."""
        if self.shift is None:  # the keys do not depend on the time, so a slot only needs a new label
            times = dict(wanted)
            relabelled = {entry.latent: index for index, entry in enumerate(self.slots) if entry.latent in times}
            for latent, index in relabelled.items():
                self.slots[index] = Entry(latent, times[latent])
        where = {entry: index for index, entry in enumerate(self.slots)}
        self._set_aside(wanted, where)

        staying = {where[entry]: entry for entry in wanted if where.get(entry, len(wanted)) < len(wanted)}
        arriving = [entry for entry in wanted if where.get(entry, len(wanted)) >= len(wanted)]
        holes = [index for index in range(len(wanted)) if index not in staying]
        if len(wanted) > self.capacity:
            self.reserve(len(wanted))
        for index, entry in zip(holes, arriving):
            if entry in where:
                self._slot(index).copy_(self._slot(where[entry]))
            else:
                self._bring_back(entry, self._slot(index))
        placed = staying | dict(zip(holes, arriving))
        self.slots, self._labels = [placed[index] for index in range(len(wanted))], None
        if not self._on_host:  # a copy on the host stays, so that it need not be downloaded again
            for entry in filter(self._unmoved, wanted):
                self.aside.pop(entry.latent, None)

    def _set_aside(self, wanted: list[Entry], where: dict[Entry, int]) -> None:
        """Copy the held latents that are about to lose their slot, or to be needed in a second one."""
        needed = {entry.latent for entry in wanted if entry not in where}
        unmoved = {entry.latent for entry in wanted if self._unmoved(entry)}
        held = set(self.latents)
        for entry, index in where.items():
            at_risk = entry.latent in needed or entry.latent not in unmoved
            if at_risk and entry.latent in held and entry.latent not in self.aside and self._unmoved(entry):
                device = "cpu" if self._on_host and not self.buffer.is_meta else self.buffer.device
                self.aside[entry.latent] = self._slot(index).to(device, copy=True)

    def _bring_back(self, entry: Entry, slot: Tensor) -> None:
        slot.copy_(self.aside[entry.latent])
        if self.shift is not None and entry.time != entry.latent:
            by = torch.full((self.tokens_a_latent, 1), entry.time - entry.latent, device=slot.device)
            for keys in slot[:, KEYS]:
                keys.copy_(self.shift(keys, by))

    def commit(self, block: Block, frames: Frames | None, attention: Sequence[Attention]) -> None:
        written = range(block.start, block.end)
        self.slots += [Entry(latent, latent) for latent in written]
        self.latents = [*self.latents, *written]
        self._labels = None
        if frames is not None:
            self.frames = frames.clone() if self.frames is None else Frames.cat([self.frames, frames])

    def rewindable(self, end: int) -> int:
        earliest = max(self.policy.sink, end - self.policy.budget)
        start = end
        while start > earliest and start - 1 in self.latents:
            start -= 1
        return start

    def rewind(self, start: int) -> None:
        self._hold_only([latent for latent in self.latents if latent < start])
        self._arrange([entry for entry in self.slots if entry.latent < start])

    def held(self, layer: int) -> Held:
        size = self.tokens_a_latent
        if self._labels is None:
            entries = torch.tensor(self.slots, dtype=torch.long, device="cpu").view(-1, 2).repeat_interleave(size, 0)
            cells = torch.arange(size, device="cpu").repeat(self.filled)[:, None]
            labels = upload(torch.cat([entries, cells], 1), self.buffer.device)
            self._labels = dict(zip(("latents", "times", "cells"), labels.split(1, 1)))
        past = self.buffer[layer, :, : self.filled * size]
        return Held(keys=past[KEYS], values=past[VALUES], **self._labels)

    def attended(self) -> list[int]:
        return sorted(set(self.chosen))

    def usage(self) -> Usage:
        aside = sum(stored.nbytes for stored in self.aside.values())
        notes = size_in_bytes([self.frames, self.notes])
        return Usage(
            tokens=len(self.chosen) * self.tokens_a_latent,
            device_bytes=self.buffer.nbytes + (0 if self._on_host else aside),
            host_bytes=notes + (aside if self._on_host else 0),
        )

    def state(self) -> dict[str, Any]:
        return {
            "slots": [tuple(entry) for entry in self.slots],
            "aside": self.aside,
            "latents": self.latents,
            "frames": self.frames,
            "notes": self.notes,
            "chosen": self.chosen,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.slots = [Entry(*entry) for entry in state["slots"]]
        self.aside, self.notes = dict(state["aside"]), copy.deepcopy(state["notes"])
        self.latents, self.frames, self.chosen = state["latents"], state["frames"], state["chosen"]
