"""Makes XLA's own products round as the chip's do, so that a kernel and its reference agree as they do there."""

import dataclasses
import re
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.interpreters import mlir

from pallasim.chips import Chip
from pallasim.dtypes import BFLOAT16, FLOAT32
from pallasim.findings import Finding, KernelError
from pallasim.frontend.devices.patches import Patches
from pallasim.products import Algorithm, Product, product_on, units
from pallasim.products.contractions import Contraction

_IN_FLOAT32 = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)
# By the type of an operand's parts and their number. Three parts of bfloat16 are a whole float32.
_ROUNDINGS = {
    ("BF16", 1): units.TO_BFLOAT16,
    ("BF16", 2): units.TWO_BFLOAT16,
    ("TF32", 1): units.TO_TF32,
    ("TF32", 2): units.TWO_TF32,
}


def algorithm_of(precision: Any) -> Algorithm:
    """For the `precision` parameter of a product or a convolution."""
    if precision in (None, lax.DotAlgorithmPreset.DEFAULT):
        return Algorithm()
    if isinstance(precision, lax.DotAlgorithm):
        name = "BF16" if precision.lhs_precision_type == BFLOAT16 else ""
        parts = {1: 1, 3: 2}.get(precision.num_primitive_operations)
        short = precision.allow_imprecise_accumulation or precision.accumulation_type == np.float16
        return Algorithm(None, _ROUNDINGS.get((name, parts or 3)), short)
    if isinstance(precision, lax.DotAlgorithmPreset):
        name = precision.name
        parts = 2 if name.endswith("_X3") else 3 if re.search(r"_X\d$", name) else 1
        short = name.endswith(("FAST_ACCUM", "_F16"))
        return Algorithm(None, _ROUNDINGS.get((name.partition("_")[0], parts)), short)
    left, right = precision if isinstance(precision, tuple) else (precision, precision)
    return Algorithm((left.name, right.name))


def install(patches: Patches, chip: Chip) -> None:
    rules = mlir._platform_specific_lowerings["cpu"]
    for primitive in (lax.dot_general_p, lax.conv_general_dilated_p):
        entry = rules[primitive]
        patches.set_item(
            rules, primitive, dataclasses.replace(entry, rule=partial(_lower, chip, primitive, entry.rule))
        )


def _lower(chip: Chip, primitive: Any, on_cpu: Any, ctx: Any, *operands: Any, precision: Any, **params: Any) -> Any:
    result, algorithm = ctx.avals_out[0].dtype, algorithm_of(precision)
    named = algorithm.levels is None
    if result == np.complex64 and chip.precision != "full":
        real = params | {"precision": precision, "preferred_element_type": FLOAT32}
        return mlir.lower_fun(partial(_by_parts, partial(primitive.bind, **real)), multiple_results=False)(
            ctx, *operands
        )
    stored = [_stored_type(chip, precision, aval.dtype) for aval in ctx.avals_in]
    accumulator = np.dtype(getattr(precision, "accumulation_type", None) or result)
    product = Product(accumulator)
    if named or primitive is not lax.dot_general_p or _needs_matrix_unit(chip, ctx.avals_in, params):
        product = product_on(chip, "xla", stored[0], stored[1], accumulator, algorithm)
    # The order in which a library adds up a convolution is not published.
    in_order = product.sums is not None and primitive is lax.dot_general_p
    if not (named or in_order or any(product.roundings)):
        return on_cpu(ctx, *operands, precision=precision, **params)
    wide = jnp.promote_types(FLOAT32, accumulator if accumulator.itemsize > 2 else FLOAT32)

    def multiply(*sides: Any) -> Any:
        left, right = (side.astype(dtype).astype(wide) for side, dtype in zip(sides, stored, strict=True))
        if in_order:
            on_host = partial(Contraction(left.shape, right.shape, params["dimension_numbers"]).multiply, product)
            shape = jax.ShapeDtypeStruct(ctx.avals_out[0].shape, accumulator)
            return jax.pure_callback(lambda *each: on_host(*map(np.asarray, each)), shape, left, right).astype(result)
        plain = params | {"precision": _IN_FLOAT32, "preferred_element_type": wide}
        total = reduce(lax.add, [primitive.bind(*pair, **plain) for pair in product.passes(left, right)])
        return (total if chip.precision == "full" else total.astype(accumulator)).astype(result)

    return mlir.lower_fun(multiply, multiple_results=False)(ctx, *operands)


def _by_parts(multiply: Any, left: Any, right: Any) -> Any:
    """A matrix unit multiplies only real numbers."""
    (a, b), (c, d) = ((jnp.real(each).astype(FLOAT32), jnp.imag(each).astype(FLOAT32)) for each in (left, right))
    return lax.complex(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


def _stored_type(chip: Chip, precision: Any, dtype: Any) -> np.dtype:
    """What an algorithm converts its operands to, before any rounding of the matrix unit's."""
    if chip.precision == "full":
        return np.dtype(dtype)
    if getattr(precision, "name", "").startswith("F8"):
        message = f"pallasim cannot model the algorithm {precision.name}, since JAX does not say how it scales"
        help = 'pick another algorithm, or compute products in float32 with precision="full"'
        raise KernelError([Finding("unsupported", "unsupported", message, help=help)])
    if isinstance(precision, lax.DotAlgorithm):
        parts = np.dtype(precision.lhs_precision_type)
        return np.dtype(dtype) if parts == BFLOAT16 else parts
    accepted = getattr(precision, "supported_lhs_types", None)
    return np.dtype(dtype if not accepted or dtype in accepted else accepted[0])


def _needs_matrix_unit(chip: Chip, operands: Any, params: dict[str, Any]) -> bool:
    """XLA's simplifier turns a product with a vector, or without a sum, into elementwise arithmetic.

    tokamax's tests of `proj_and_save_state` show that a single row is exact on a v6e, and rounded on a 7x.
    """
    layout = Contraction(operands[0].shape, operands[1].shape, params["dimension_numbers"])
    rows, columns = layout.stack_shape[-2:]
    return layout.depth > 1 and columns > 1 and (rows > 1 or (chip.platform == "tpu" and chip.generation >= 7))
