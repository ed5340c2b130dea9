"""The ceiling: a cache that frees nothing."""

from ..policy import CachePolicy, Latents
from ..views import Past


class Full(CachePolicy):
    """Every past latent, whatever the budget: the ceiling against which the others are read.

    Source: Self-Forcing's default cache (guandeh17/Self-Forcing, arXiv 2506.08009). That holds 21 latents and then
    fails, and this one grows.
    """

    bounded = False

    def choose(self, past: Past) -> Latents:
        return past.latents
