"""A `lax.dot_general` as a product of stacks of matrices."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pallasim.products.product import Product, widened


def contraction(product: Product, left: tuple[int, ...], right: tuple[int, ...], dimensions: Any) -> Callable[..., Any]:
    """For operands of these shapes. A product of two matrices may take a third to add to."""
    (left_summed, right_summed), (left_batch, right_batch) = dimensions
    left_free = [axis for axis in range(len(left)) if axis not in (*left_summed, *left_batch)]
    right_free = [axis for axis in range(len(right)) if axis not in (*right_summed, *right_batch)]
    batch = [left[axis] for axis in left_batch]
    rows, columns = [left[axis] for axis in left_free], [right[axis] for axis in right_free]
    depth = math.prod(left[axis] for axis in left_summed)
    left_order, left_shape = (*left_batch, *left_free, *left_summed), (*batch, math.prod(rows), depth)
    right_order, right_shape = (*right_batch, *right_summed, *right_free), (*batch, depth, math.prod(columns))
    shape = (*batch, *rows, *columns)

    def multiply(x: Any, y: Any, start: Any = None) -> Any:
        # The order in which BLAS adds depends on the layout, which must not show in results.
        x, y = np.asarray(widened(x), order="C"), np.asarray(widened(y), order="C")
        if np.may_share_memory(x, y):  # NumPy has another routine for a matrix and its own transpose
            y = y.copy()
        x, y = x.transpose(left_order).reshape(left_shape), y.transpose(right_order).reshape(right_shape)
        return product(x, y, start).reshape(shape)

    return multiply
