"""The op sets, by which `--complete` asks nothing new of a device that was complete before."""

from placeops.registry import COMPLEX_DTYPES, FLOAT_DTYPES, OpDef

OPSETS = (1, 2)

# fmt: off
OPSET_1 = dict.fromkeys([
    "abs", "add", "div_no_nan", "divide", "equal", "erf", "exp", "gather", "maximum", "minimum",
    "reduce_max", "reduce_mean", "reduce_sum", "sqrt", "subtract", "tanh", "where",
    "cos_sim", "cos_sim_grad", "embedding", "gelu", "gelu_grad", "group_norm", "group_norm_grad",
    "layer_norm", "layer_norm_grad", "mul", "mul_grad", "rms_norm", "rms_norm_grad", "silu",
    "silu_grad", "softmax", "softmax_grad", "spectral_norm", "spectral_norm_grad",
], FLOAT_DTYPES) | dict.fromkeys([
    "cast", "conj", "full_like", "matmul", "multiply", "reshape", "transpose",
    "eigvalsh", "eigvalsh_grad",
], FLOAT_DTYPES + COMPLEX_DTYPES)
"""The ops of set 1, each with the dtypes that count. Set 2 adds all that is built in."""
# fmt: on


def is_in_opset(op: OpDef, dtype: str, opset: int) -> bool:
    """A user's op is in every set."""
    return opset > 1 or not op.builtin or dtype in OPSET_1.get(op.name, ())
