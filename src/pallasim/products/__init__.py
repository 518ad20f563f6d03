"""Matrix products as each chip's matrix units compute them."""

from pallasim.products.methods import product_on
from pallasim.products.product import Product, widened

__all__ = ["Product", "product_on", "widened"]
