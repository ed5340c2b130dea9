"""Results made from given scores, for tests of the report."""

import numpy as np

from benchmarks.evaluation.metrics.base import Column
from benchmarks.evaluation.scores import ClipScores
from benchmarks.report import summary
from benchmarks.report.results import Results, Row

NOISE = np.random.default_rng(0).normal(0, 0.01, 8)
COLUMNS = {"psnr": Column("PSNR", 2, higher=True), "mse": Column("MSE", 3, higher=False)}


def row(name, psnr, kind="memory", seed=0, **fields):
    scores = np.broadcast_to(psnr + NOISE, NOISE.shape)
    clips = [ClipScores(name=str(n), frames=1, metrics={"psnr": s, "mse": 1 / s}) for n, s in enumerate(scores)]
    return summary.with_scores(Row(name=name, perspective="1st", seed=seed, kind=kind, **fields), {"mem_test": clips})


def table(*rows):
    return Results(protocol={"data": "test"}, rows=list(rows), columns=COLUMNS)
