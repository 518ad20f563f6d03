"""The operations of every target. Comments list attributes. Arithmetic means what `jax.lax` means by the name.

`flush` turns a subnormal float32 into a zero of its sign.
"""

from pallasim.ir.signature import Signature

UNARY = """abs ceil clz cos exp exp2 expm1 floor flush is_finite log log1p log2 logistic neg not population_count
    reciprocal round_away round_even rsqrt sign sin sqrt square tan tanh""".split()  # noqa: SIM905
BINARY = """add and atan2 div eq ge gt le lt max min mul ne nextafter or pow rem shift_left
    shift_right_arithmetic shift_right_logical sub xor""".split()  # noqa: SIM905
REDUCTIONS = ["sum", "prod", "max", "min", "and", "or", "xor"]

SIGNATURES = {
    **dict.fromkeys(UNARY, Signature("x", "elementwise")),
    **dict.fromkeys(BINARY, Signature("x y", "elementwise")),
    "convert": Signature("x", "elementwise"),
    "reinterpret": Signature("x", "elementwise"),  # the same bits as another type of the same width
    "select": Signature("predicate if_true if_false", "elementwise"),
    "iota": Signature("", "pure"),  # one-dimensional
    "broadcast": Signature("x", "pure"),  # as in NumPy
    "reshape": Signature("x", "pure"),
    "transpose": Signature("x", "pure"),  # permutation
    "slice": Signature("x", "pure"),  # key: a tuple of slices
    "concatenate": Signature("*parts", "pure"),  # axis
    "bitcast": Signature("x", "pure"),  # axis: along which elements are packed
    "reduce": Signature("x", "pure"),  # operation: one of REDUCTIONS; axes
    "dot": Signature("left right *start", "pure"),  # dimensions: as lax.dot_general has them; product
    "roll": Signature("x shift", "pure"),  # axis
    # A `call` may have a `garbage_rule`. Without one, each of its elements may depend on all of its operands.
    "call": Signature("*arguments", "pure"),  # function: from NumPy arrays to a sequence of them; label
    "undefined_unless": Signature("x valid", "pure"),  # cause. It gives `x`, which is garbage where it is not valid
    # Views. `index` has a stride for each sliced dimension, which takes a start and a size, and None for each
    # dimension that takes an index or an array of them. Dimensions that it leaves out stay whole.
    "index": Signature("ref *positions", "view", addresses=("positions",)),  # strides
    "mask_ref": Signature("ref mask", "view"),  # only the elements where the mask holds are touched
    "reshape_ref": Signature("ref", "view"),
    "pad_ref": Signature("ref", "view"),
    "transpose_ref": Signature("ref", "view"),  # permutation
    "bitcast_ref": Signature("ref", "view"),  # axis
    "choose_ref": Signature("which *refs", "view", addresses=("which",)),
    "checked_choice": Signature("which", addresses=("which",)),  # count. The `which` of a `choose_ref`, in range
    "alloc": Signature(),  # allocation
    "free": Signature("*refs"),
    # Its elements become garbage. With `source`, a view that is about to be copied into it, the rest is padding.
    "discard": Signature("ref *source", writes=("ref",)),
    "load": Signature("ref", "read"),  # removable, if present: it does not happen unless its value is used
    "store": Signature("ref value", writes=("ref",), data=("value",)),  # the value broadcasts
    # Control flow. The region of `for` takes the counter and the carried values; `while` has a condition and a body.
    "for": Signature("lower upper *carried"),  # unrolled, if present: the compiler sees a constant counter
    "while": Signature("*carried"),
    "switch": Signature("which"),  # a region for each value; the nearest one when out of range
    "multiple_of": Signature("value", addresses=("value",)),  # divisors
    "print": Signature("*values", ignores_garbage=True),  # render: from the values to text
    "assert": Signature("failed", ignores_garbage=True),  # message; halts: whether the chip would
    # run: a function of the thread, the site and the values, added to observe a launch
    "probe": Signature("*values", ignores_garbage=True),
    "unsupported": Signature(),  # what; help
    # Added in following garbage. Each calls `run` with the thread, the site and its operands, but only if one of its
    # first `guards` operands is not zero. Otherwise it gives no marks, or the value that it was to decide on.
    "garbage_of": Signature("*operands", "pure"),
    "decide": Signature("marks value", "pure"),
    "mark": Signature("marks ref"),
}
