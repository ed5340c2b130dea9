"""The class that cache policies derive from."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from ..component import Component
from ..errors import MemopsError
from .views import Candidates, Past

Latents = Sequence[int] | Tensor

DEFAULT_BUDGET = 9
"""With blocks of 3, this is LongLive's window of 12."""


class CachePolicy(Component):
    """Decides which past keys and values a causal model attends to. All others are freed.

    A policy defines `choose`, to pick whole latents, or `score`, to rank single tokens. `budget` counts the past
    latents that a block attends to: it includes any sink, and leaves out the block itself.

    One policy serves many videos, so it keeps nothing on `self`. It is asked about one video at a time.
    """

    needs_cameras: ClassVar[bool] = False
    """Whether `choose` reads cameras. Where there are none, the policy is skipped."""
    needs_text: ClassVar[bool] = False
    """Whether `score` reads the caption's keys. Where there is no caption, the policy is skipped."""
    needs_latents: ClassVar[bool] = False
    """Whether `past.frames` must have the latents' content beside their cameras."""
    bounded: ClassVar[bool] = True
    """Whether the budget applies. It does to all but `full`, the ceiling against which the others are read."""

    needs_depth: bool = False
    """Whether `past.frames` must have the depth of observed latents."""
    sink: int = 0
    """How many first latents a new caption leaves as they are, and `score` cannot evict."""
    recent: int = 0
    """How many newest latents `score` cannot evict."""
    archive: int = 0
    """How many latents may be held beyond those attended to, so that `choose` can bring them back."""
    archive_on_host: bool = True
    """Whether the archive is in the host's memory, or on the device."""
    renumber: bool = False
    """Whether what is attended to moves up to the block, in order and without gaps, or keeps its own time."""
    recaches: bool = True
    """Whether a new caption has the recent latents computed again."""

    def __init__(self, config: Any = None, *, budget: int = DEFAULT_BUDGET) -> None:
        if isinstance(budget, bool) or not isinstance(budget, int) or budget < 1:
            raise MemopsError(f"a policy's budget must be a whole number of latents, at least 1, not {budget!r}")
        self.config: Any = self.Config() if config is None else config
        self.budget = budget
        self.setup()

    def setup(self) -> None:
        """Set what depends on `config` or `budget`, such as `sink`. It is called once, when the policy is built."""

    def choose(self, past: Past) -> Latents:
        """Return at most `budget` of `past.latents`, for the next block to attend to in every layer.

        It is called before every block but the first. For a sliding window: `return past.latents[-self.budget :]`.
        """
        raise NotImplementedError

    def keep(self, past: Past, chosen: list[int]) -> Latents:
        """Return at most `archive` more of `past.latents`, to hold beside the `chosen`. The default is the newest."""
        others = sorted(set(past.latents.tolist()) - set(chosen))
        return others[max(len(others) - self.archive, 0) :]

    def place(self, past: Past, chosen: list[int]) -> Latents:
        """Return a time position before `past.start` for each of the `chosen`. The default follows `renumber`.

        One latent may be chosen several times, and so be attended to at several positions.
        """
        if not self.renumber:
            return chosen
        times = {latent: past.start - age for age, latent in enumerate(sorted(chosen, reverse=True), 1)}
        return [times[latent] for latent in chosen]

    def score(self, tokens: Candidates) -> Tensor:
        """Return each token's worth: [N], or [N, heads] to keep other tokens in each head.

        It is called for each layer after a block that overfills the cache. The `sink` and `recent` latents stay, the
        highest scores fill the rest of the budget, and the newer token wins a tie. To keep the smallest keys:
        `return -tokens.keys.norm(dim=-1)`.
        """
        raise NotImplementedError

    @property
    def scores_tokens(self) -> bool:
        """Whether the policy defines `score`."""
        return type(self).score is not CachePolicy.score

    def ends(self, past: Past) -> list[int]:
        """Return those of `past.latents` that are among the first `sink` or the newest `recent`."""
        return past.latents[(past.latents < self.sink) | (past.ages <= self.recent)].tolist()

    def share(self, setting: int | None, share: float, *, leaving: int = 0) -> int:
        """Return a `setting` in latents or, for None, a `share` of the budget: at least 1, if `leaving` allows."""
        if setting is not None:
            return setting
        return max(min(max(int(share * self.budget), 1), self.budget - leaving), 0)

    def latents_held(self, length: int, block: int) -> tuple[float, float]:
        """Return at most how many latents' keys and values a video of `length` holds: on the device, and on the host.

        Renumbered keys are also held unmoved, so that rounding never builds up.
        """
        attended = min(self.budget + block, length) if self.bounded else length
        if attended == length:
            return length * (1.5 if self.scores_tokens and self.renumber else 1), 0
        if self.scores_tokens:
            return attended * (1.5 if self.renumber else 1), 0
        moves = self.renumber or type(self).place is not CachePolicy.place
        aside = min(self.archive + self.budget, length)
        if self.archive and self.archive_on_host:
            return attended, aside
        return attended + (aside if moves else min(self.archive, length)), 0

    def check(self) -> None:
        """Raise a `MemopsError` if the policy's declarations contradict each other or its budget."""
        name = type(self).__name__
        if not hasattr(self, "budget"):
            raise MemopsError(f"{name}.__init__ must call super().__init__(config, budget=budget)")
        if self.scores_tokens == (type(self).choose is not CachePolicy.choose):
            raise MemopsError(f"{name} must define either `choose` or `score`, and not both")
        for field in ("sink", "recent", "archive"):
            if not isinstance(count := getattr(self, field), int) or count < 0:
                raise MemopsError(f"{name}.{field} must be a whole number of latents, not {count!r}")
        if self.sink + self.recent > self.budget:
            raise MemopsError(
                f"{name}: a sink of {self.sink} and {self.recent} recent latents exceed the budget of {self.budget}"
            )
        if self.scores_tokens and (self.archive or self.needs_cameras or not self.bounded):
            raise MemopsError(f"{name} scores tokens, which has no archive, no cameras and a bound. Use `choose`.")
        if self.needs_text and not self.scores_tokens:
            raise MemopsError(f"{name} needs text, which only `score` is shown")
