"""Deep Forcing: a deep sink, and the tokens that recent queries attend to."""

import attrs
import torch
from torch import Tensor

from ...config import between
from ..policy import CachePolicy
from ..views import Candidates


@attrs.frozen
class DeepForcingConfig:
    sink: int | None = between(None, 0)
    """How many first latents stay. The default is the paper's share of the budget, 10 of 16."""
    recent: int | None = between(None, 0)
    """How many newest latents stay. The default is the paper's share, 4 of 16."""


class DeepForcing(CachePolicy):
    """A deep sink, the newest latents, and between them the tokens that the last block's queries match best.

    Source: arXiv 2512.05081, Eq. 7, and the authors' first release as a fork has it (Nizben/Spectral_C, commit
    ea9961a). Departures: tokens are evicted after every block, by its clean queries; that code lets the cache grow to
    21 latents, and then uses the last four latents' queries, noisy ones too. The scored tokens move in time with the
    sink, as in the paper; that code moves only the sink. A token may be chosen any number of times.
    """

    Config = DeepForcingConfig
    renumber = True

    def setup(self) -> None:
        self.recent = self.share(self.config.recent, 4 / 16)
        self.sink = self.share(self.config.sink, 10 / 16, leaving=self.recent + 1)

    def score(self, tokens: Candidates) -> Tensor:
        return torch.einsum("nhd,hd->n", tokens.keys.float(), tokens.queries.float().sum(0))
