"""The cached arrays that training reads by spans."""

import os

import numpy as np
import pytest
import torch

from benchmarks.training.arrays import Array
from memops import MemopsError

SHAPE = (7, 3, 5)


@pytest.fixture
def array(tmp_path):
    return Array(tmp_path / "values.npy", SHAPE).fill(torch.randn(SHAPE).unbind)


@pytest.mark.parametrize("span", [np.s_[:], np.s_[2:5], np.s_[5:99], np.s_[-2:], np.s_[1:6:2], np.s_[4:4], np.s_[9:]])
def test_a_span_is_what_numpy_loads(array, span):
    expected = torch.from_numpy(np.load(array.path)[span].astype(np.float32))
    torch.testing.assert_close(array[span], expected, atol=0, rtol=0)


@pytest.mark.parametrize("was_read", [False, True])
def test_a_file_that_is_cut_during_a_run_is_refused(array, was_read):
    if was_read:
        array[:1]
    os.truncate(array.path, array.path.stat().st_size - 6)  # the checksum, and one value
    with pytest.raises(MemopsError, match=r"values\.npy: was cut short"):
        array[5:]
