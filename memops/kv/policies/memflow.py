"""MemFlow's bank of the latents that match the caption."""

import attrs
import torch
from torch import Tensor

from ...config import between
from ..policy import CachePolicy
from ..views import Candidates


@attrs.frozen
class MemFlowConfig:
    sink: int | None = between(None, 0)
    """How many first latents stay. The default is the release's share of the budget, 3 of 12."""
    recent: int | None = between(None, 0)
    """How many newest latents stay. The default is the release's share, 6 of 12. The bank has the rest."""
    stride: int = between(9, 1)
    """One latent in this many enters the bank. The release takes the first of every third block of 3."""


class MemFlow(CachePolicy):
    """A sink, the newest latents, and in each layer a bank of the latents whose keys best match the caption's.

    The bank's newest entry always stays. Source: KlingTeam/MemFlow (arXiv 2512.14699), whose window and bank are a
    budget of 12. Departures: a latent enters the bank as it leaves the recent ones, where that code attends to it
    twice until then; room that the bank has not yet filled goes to the newest other latents; reading is never sparse.
    Its authors also train their weights with the bank.
    """

    Config = MemFlowConfig
    needs_text = True

    def setup(self) -> None:
        self.recent = self.share(self.config.recent, 6 / 12)
        self.sink = self.share(self.config.sink, 3 / 12, leaving=self.recent + 1)

    def score(self, tokens: Candidates) -> Tensor:
        latents, stride = tokens.latents[:, 0], self.config.stride
        matches = torch.einsum("nhd,hd->n", tokens.keys.float(), tokens.text_keys.float().mean(0))
        by_latent = latents.argsort(stable=True).view(-1, tokens.tokens_a_latent)  # this policy splits no latent
        means = matches[by_latent].mean(1, keepdim=True).expand_as(by_latent)
        scores = torch.empty_like(matches).scatter_(0, by_latent.flatten(), means.flatten())
        newest_entry = (tokens.end - self.recent - 1) // stride * stride
        return scores.masked_fill(latents % stride != 0, -torch.inf).masked_fill(latents == newest_entry, torch.inf)
