"""The baseline with no memory."""

from ..policy import CachePolicy, Latents
from ..views import Past


class Window(CachePolicy):
    """A sliding window: the newest latents, at their own times.

    Source: Self-Forcing's `local_attn_size` (guandeh17/Self-Forcing, arXiv 2506.08009), which is `budget` plus a block.
    There are no departures.
    """

    def choose(self, past: Past) -> Latents:
        return past.latents[-self.budget :]
