"""A `lax.dot_general` as a product of stacks of matrices."""

import math
from typing import Any

import numpy as np

from pallasim.products.product import Product


class Contraction:
    """For operands of these shapes."""

    def __init__(self, left: tuple[int, ...], right: tuple[int, ...], dimensions: Any) -> None:
        (left_summed, right_summed), (left_batch, right_batch) = dimensions
        left_free = [axis for axis in range(len(left)) if axis not in (*left_summed, *left_batch)]
        right_free = [axis for axis in range(len(right)) if axis not in (*right_summed, *right_batch)]
        batch = [left[axis] for axis in left_batch]
        rows, columns = [left[axis] for axis in left_free], [right[axis] for axis in right_free]
        self.depth = depth = math.prod(left[axis] for axis in left_summed)
        self._left = (*left_batch, *left_free, *left_summed), (*batch, math.prod(rows), depth)
        self._right = (*right_batch, *right_summed, *right_free), (*batch, depth, math.prod(columns))
        # Which axes of each operand become the stack, the rows and the columns.
        self.left_axes = tuple(left_batch), tuple(left_free), tuple(left_summed)
        self.right_axes = tuple(right_batch), tuple(right_summed), tuple(right_free)
        self.stack_shape = (*batch, math.prod(rows), math.prod(columns))
        self.shape = (*batch, *rows, *columns)

    def matrices(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (left_order, left_shape), (right_order, right_shape) = self._left, self._right
        return x.transpose(left_order).reshape(left_shape), y.transpose(right_order).reshape(right_shape)

    def multiply(self, product: Product, x: Any, y: Any, start: Any = None) -> np.ndarray:
        """A product of two matrices may take a third to add to."""
        x, y = np.asarray(x), np.asarray(y)
        if not product.adds_in_float32:
            # The order in which BLAS adds depends on the layout, which must not show in results. NumPy also has another
            # routine for a matrix and its own transpose.
            x, y = np.asarray(x, order="C"), np.array(y, order="C")
        return product(*self.matrices(x, y), start).reshape(self.shape)
