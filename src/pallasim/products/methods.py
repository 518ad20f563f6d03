"""Which product a chip computes."""

import numpy as np

from pallasim.chips import Chip
from pallasim.products.product import Product


def product_on(chip: Chip, left: np.dtype, right: np.dtype, result: np.dtype) -> Product:
    return Product(result)
