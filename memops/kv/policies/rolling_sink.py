"""Rolling Sink, which replays the video's start."""

from ..policy import CachePolicy, Latents
from ..views import Past


class RollingSink(CachePolicy):
    """A sliding window in which all but the last block show the video's first latents, forwards and then backwards.

    A model that was trained on short clips drifts less when its context stays as clean as it was in training.
    Source: haodong2000/RollingSink (arXiv 2602.07775), whose window of 21 is a budget of 18. Departure: blocks may
    have any length, where its code takes 3.
    """

    archive_on_host = False

    def setup(self) -> None:
        self.sink = self.archive = self.budget

    def choose(self, past: Past) -> Latents:
        last_block = past.latents[past.ages <= past.block].tolist()
        return [time if time in last_block else self._replayed(time) for time in self._window(past)]

    def _window(self, past: Past) -> range:
        return range(max(past.start - self.budget, 0), past.start)

    def _replayed(self, time: int) -> int:
        phase = time % (2 * self.sink)
        return min(phase, 2 * self.sink - 1 - phase)

    def keep(self, past: Past, chosen: list[int]) -> Latents:
        return past.latents[past.latents < self.sink]

    def place(self, past: Past, chosen: list[int]) -> Latents:
        return self._window(past)
