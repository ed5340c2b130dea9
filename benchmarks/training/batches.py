"""Draw each micro-batch while the device works on the one before."""

from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

from memops.nn.learner import Batch

from .samples import Samples


class Batches:
    """A process's micro-batches, of the samples in `parts` at each step, with the teacher's `features`.

    With `ahead`, a thread draws the next one. A batch depends on its step alone, so this changes no result.
    """

    def __init__(self, samples: Samples, parts: list[range], features: Collection[str], ahead: bool) -> None:
        self.samples, self.parts, self.features = samples, parts, features
        self._thread = ThreadPoolExecutor(1) if ahead else None
        self._coming: dict[tuple[int, int], Future[Batch]] = {}

    def _draw(self, step: int, number: int) -> Batch:
        return self.samples.batch(step, self.parts[number], self.features)

    def take(self, step: int, number: int) -> Batch:
        """Give micro-batch `number` of a step, and start on the one after it."""
        coming = self._coming.pop((step, number), None)
        batch = self._draw(step, number) if coming is None else coming.result()
        following = divmod(step * len(self.parts) + number + 1, len(self.parts))
        if self._thread is not None and following[0] < self.samples.config.steps:
            self._coming = {following: self._thread.submit(self._draw, *following)}
        return batch
