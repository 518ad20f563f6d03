"""Holds `Cells` to an array with a number for every element."""

import random

import numpy as np
import pytest
from test_views import random_step

from pallasim.dtypes import bit_width
from pallasim.machine.buffers import Buffer
from pallasim.machine.steps import Mask
from pallasim.machine.views import rows_of
from pallasim.ordering.cells import Cells


def random_view(rng, buffer):
    view, array = buffer.view(), buffer.array
    model = np.zeros((*array.shape, bit_width(array.dtype) // 4), int)
    for _ in range(rng.randint(0, 3)):
        if view.shape:
            step, model = random_step(rng, view, model, overhang=int(rng.random() < 0.1))
            view = view.derive(step)
    if view.shape and rng.random() < 0.2:
        return rows_of(view, np.array(rng.choices(range(view.shape[0]), k=3)))
    if rng.random() < 0.05:
        return view.derive(Mask(np.reshape(rng.choices([False, True], k=view.size), view.shape)))
    return view


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32])
def test_a_view_covers_the_cells_of_its_elements_and_no_others(dtype):
    coarse = 0
    for seed in range(300):
        rng = random.Random(seed)
        buffer = Buffer("b", np.empty([rng.choice([1, 2, 3, 4, 8]) for _ in range(rng.randint(1, 3))], dtype))
        cells, expected = Cells(buffer.array), np.zeros(buffer.array.shape, np.int32)
        for bit in range(5):
            view = random_view(rng, buffer)
            for table, index in (cells.locate(view), view.locate(expected)):
                table[index] += 1 << bit
            each = expected.size // cells.numbers.size
            np.testing.assert_array_equal(cells.numbers.repeat(each), expected.ravel(), str(seed))
            coarse += each > 1
    assert coarse > 200
