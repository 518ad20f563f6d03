"""Matrix products as each chip's matrix units compute them."""

from pallasim.products.product import Product, Rounding, widened
from pallasim.products.units import Algorithm, Unit, product_on

__all__ = ["Algorithm", "Product", "Rounding", "Unit", "product_on", "widened"]
