"""Infinity-RoPE, whose positions never leave the range that the model was trained on."""

import attrs

from ...config import between
from ..policy import CachePolicy, Latents
from ..views import Past

AFTER_NEW_CAPTION = 2
"""How many recent latents outlive a change of caption."""


@attrs.frozen
class InfinityRopeConfig:
    sink: int | None = between(None, 0)
    """How many first latents stay. The default is 1, if the budget has room for a recent latent too."""


class InfinityRope(CachePolicy):
    """The first latent and the newest, numbered without gaps. A new caption frees all but the sink and two latents.

    Source: yesiltepe-hidir/infinity-rope (arXiv 2511.20649), whose window of 6 is a budget of 3. Departures: the
    sink moves up to the block, where its code moves the block back to the sink, which gives the same attention.
    There are no scene cuts.
    """

    Config = InfinityRopeConfig
    renumber = True
    recaches = False

    def setup(self) -> None:
        self.sink = self.share(self.config.sink, 0, leaving=1)
        self.recent = max(self.budget - self.sink, 0)

    def choose(self, past: Past) -> Latents:
        recent = min(self.recent, AFTER_NEW_CAPTION) if past.new_caption else self.recent
        return past.latents[(past.latents < self.sink) | (past.ages <= recent)]
