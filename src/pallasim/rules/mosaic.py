"""The rules that only the TensorCore's own compiler applies, after JAX's lowering has accepted a kernel."""

from pallasim.rules import alignment, operand_types, reshapes, strides

RULES = (alignment.check, operand_types.check, reshapes.check, strides.check)
