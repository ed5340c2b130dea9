"""A baseline that reaches far back, and knows nothing of cameras or content."""

from ..policy import CachePolicy, Latents
from ..views import Past


class Uniform(CachePolicy):
    """Latents spread over the whole video, up to the newest, with no archive.

    Whenever there is one too many, the latent whose neighbours are closest together is freed, the newer on a tie.
    It is our own baseline, with no published source.
    """

    def choose(self, past: Past) -> Latents:
        latents = past.latents.tolist()
        while len(latents) > max(self.budget, 2):
            inner = range(len(latents) - 2, 0, -1)
            del latents[min(inner, key=lambda place: latents[place + 1] - latents[place - 1])]
        return latents[-self.budget :]
