"""The anomaly correlation of weather forecasting, which blur cannot win."""

import math

import torch
from torch import Tensor

from .base import Compared, Metric

_NO_ANOMALY = 2 / 255
"""A root-mean-square departure that rounding and compression alone stay under."""


class Correlation(Metric):
    """Over a clip, the cosine between how the prediction and the truth depart from the context's mean."""

    title = "Corr."
    needs_context = True
    note = "Corr. is the anomaly correlation: 1 is perfect, and the context's mean gets 0, so blur gains nothing."

    def measure(self, frames: Compared) -> Tensor:
        """[N, 3]: the mean product of the two departures, and the mean square of each."""
        assert frames.context_mean is not None
        predicted = frames.predicted - frames.context_mean
        truth = frames.truth - frames.context_mean
        products = (predicted * truth, predicted.square(), truth.square())
        return torch.stack([product.mean((1, 2, 3)) for product in products], 1)

    def total(self, values: Tensor) -> float:
        product, predicted, truth = values.mean(0).tolist()
        if min(predicted, truth) < _NO_ANOMALY**2:
            return 0.0
        return product / math.sqrt(predicted * truth)
