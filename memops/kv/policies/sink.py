"""LongLive's frame sink."""

import attrs

from ...config import between
from ..policy import CachePolicy, Latents
from ..views import Past


@attrs.frozen
class SinkConfig:
    sink: int | None = between(None, 0)
    """How many first latents stay. The default is a third of the budget, as LongLive's 3 are of 9."""
    renumber: bool = False
    """Whether the sink moves up to just before the recent latents, as with LongLive's `use_infinite_attention`."""


class Sink(CachePolicy):
    """The first latents for ever, and the newest in the rest of the budget.

    Source: LongLive (NVlabs/LongLive, branch v1.0, arXiv 2509.22622), whose window is `budget` plus a block.
    Departures: with a sink longer than a block, its code keeps the later sink latents' keys from their first, noisy
    pass, and this keeps the clean pass's. After a new caption, the recent latents are computed again block by block,
    and not in one masked pass.
    """

    Config = SinkConfig

    def setup(self) -> None:
        self.sink = self.share(self.config.sink, 1 / 3, leaving=1)
        self.recent = max(self.budget - self.sink, 0)
        self.renumber = self.config.renumber

    def choose(self, past: Past) -> Latents:
        return self.ends(past)
