"""Activations, each beside its derivative.

At a kink, the derivative is that of the outer piece, or else of the left one.

A formula clamps its argument before a branch, so that the branch not taken stays finite: its
zero cotangent would make NaN of an infinity in a second derivative.
"""

import math

from placeops.program import Tensor
from placeops.registry import FloatAttr, Gradient, Input, Shape, TensorMeta, Trait, require

from ..casekit import elementwise, invalid, normal
from ..common.activation import ACCURACY, GRAD_ACCURACY, SATURATED
from ..common.shorthand import define
from ..primitives.common import EXACT, NUMBERS
from .arithmetic import between, clip
from .common import UNARY, call, cases_with
from .transcendental import expm1_below_one, finite_log1p


def _leaky(x: Tensor, negative_slope: Tensor | float) -> Tensor:
    return x.where(x > 0, x * negative_slope)


def _leaky_rule(x: Tensor, out_grad: Tensor, negative_slope: Tensor | float) -> Tensor:
    return out_grad.where(x > 0, out_grad * negative_slope)


def _elu(x: Tensor, alpha: float, width: float = 1) -> Tensor:
    return x.where(x > 0, alpha * expm1_below_one(x.minimum(0) / width))


def _elu_slope(x: Tensor, alpha: float, width: float = 1) -> Tensor:
    is_positive = x > 0  # not minimum(x, 0), which would halve the second derivative at 0
    below = (x.constant(0).where(is_positive, x) / width).exp() * (alpha / width)
    return x.constant(1).where(is_positive, below)


def _infer_celu(x: TensorMeta, *, alpha: float) -> Shape:
    require(alpha > 0, f"alpha must be above 0, got {alpha}.")
    return x.shape


def _hardswish_rule(x: Tensor, out_grad: Tensor) -> Tensor:
    return out_grad.where(x >= 3, between(x, -3, 3, out_grad * (clip(x, -3, 3) / 3 + 0.5)))


def _sigmoid(x: Tensor) -> Tensor:
    return call("sigmoid", x)


def _softplus(x: Tensor, *, beta: float, threshold: float) -> Tensor:
    z = x * beta
    return x.where(z > threshold, (z.maximum(0) + finite_log1p((-abs(z)).exp())) / beta)


def _softplus_rule(x: Tensor, out_grad: Tensor, beta: float, threshold: float) -> Tensor:
    return out_grad.where(x * beta > threshold, out_grad * _sigmoid(x * beta))


def _infer_softplus(x: TensorMeta, *, beta: float, threshold: float) -> Shape:
    require(beta, "beta must not be 0.")
    return x.shape


def _softsign(x: Tensor) -> Tensor:
    x = clip(x, -1e30, 1e30)  # or infinity would give NaN
    return x / (1 + abs(x))


def _mish_gate(x: Tensor) -> tuple[Tensor, Tensor]:
    """tanh(softplus(x)) = n / (n + 2) with n = e^x (e^x + 2), and its derivative."""
    e = x.minimum(30).exp()
    n = e * (e + 2)
    return n / (n + 2), 4 * e * (e + 1) / (n + 2) / (n + 2)


def _mish_rule(x: Tensor, out_grad: Tensor) -> Tensor:
    gate, slope = _mish_gate(x)
    return out_grad * (gate + clip(x, -SATURATED, SATURATED) * slope)


_ALPHA = FloatAttr("alpha", "Far below 0, the result tends to -alpha.", default=1)

# fmt: off
NAMES = (
    define(
        "relu", "max(x, 0).",
        lambda x: x.maximum(0),
        lambda out, out_grad: out.constant(0).where(out == 0, out_grad),
        like=UNARY, dtypes=NUMBERS, widen=False, accuracy=EXACT,
    ),
    define(
        "relu6", "x, clipped to [0, 6].",
        lambda x: clip(x, 0, 6),
        lambda out, out_grad: between(out, 0, 6, out_grad),
        like=UNARY, widen=False, accuracy=EXACT,
    ),
    define(
        "hardtanh", "x, clipped to [t_min, t_max].",
        lambda x, t_min, t_max: clip(x, t_min, t_max),
        lambda x, out_grad, t_min, t_max: between(x, t_min, t_max, out_grad),
        like=UNARY, attrs=[FloatAttr("t_min", "The lower bound.", default=0), FloatAttr("t_max", "The upper bound.", default=24)], cases=cases_with(t_min=-1, t_max=1.5),
    ),
    define(
        "leaky_relu", "x above 0, and negative_slope * x elsewhere.",
        _leaky,
        _leaky_rule,
        like=UNARY, attrs=[FloatAttr("negative_slope", "The slope below 0.", default=0.02)], cases=cases_with(negative_slope=1.5),
    ),
    define(
        "prelu", "x above 0, and alpha * x elsewhere. The two broadcast as in NumPy.",
        lambda x, alpha: _leaky(x, alpha),
        lambda x, alpha, out_grad: (_leaky_rule(x, out_grad, alpha), out_grad * x.minimum(0)),
        **elementwise("x", Input("alpha", "The slopes below 0; [C, 1, 1] for NCHW channels.")),
        traits=Trait.ELEMENTWISE,
    ),
    define(
        "elu", "x above 0, and alpha * (exp(x) - 1) elsewhere.",
        _elu,
        lambda x, out_grad, alpha: out_grad * _elu_slope(x, alpha),
        like=UNARY, attrs=[_ALPHA], cases=cases_with(alpha=0.3),
    ),
    define(
        "celu", "x above 0, and alpha * (exp(x / alpha) - 1) elsewhere.",
        lambda x, alpha: _elu(x, alpha, alpha),
        lambda x, out_grad, alpha: out_grad * _elu_slope(x, alpha, alpha),
        like=UNARY, attrs=[_ALPHA], infer_shape=_infer_celu,
        cases=[*cases_with(alpha=2.5), invalid("alpha", "above 0", x=normal(2), alpha=0)],
    ),
    define(
        "selu", "scale * elu(x, alpha).",
        lambda x, scale, alpha: scale * _elu(x, alpha),
        lambda x, out_grad, scale, alpha: out_grad * scale * _elu_slope(x, alpha),
        like=UNARY, attrs=[FloatAttr("scale", "The slope above 0.", default=1.0507009873554805), FloatAttr("alpha", "As in elu.", default=1.6732632423543772)],
    ),
    define(
        "hardsigmoid", "slope * x + offset, clipped to [0, 1].",
        lambda x, slope, offset: clip(x * slope + offset, 0, 1),
        lambda x, out_grad, slope, offset: between(x * slope + offset, 0, 1, out_grad * slope),
        like=UNARY, attrs=[FloatAttr("slope", "The slope between the bounds.", default=0.2), FloatAttr("offset", "The value at 0.", default=0.5)], cases=cases_with(slope=0.125, offset=0.25),
    ),
    define(
        "hardswish", "x * relu6(x + 3) / 6.",
        lambda x: x.maximum(-3) * (clip(x + 3, 0, 6) / 6),
        _hardswish_rule,
        like=UNARY,
    ),
    define(
        "sigmoid", "1 / (1 + exp(-x)).",
        lambda x: 1 / (1 + (-x).exp()),
        lambda x, out_grad: out_grad * _sigmoid(x) * _sigmoid(-x),  # 1 - out would cancel
        like=UNARY,
    ),
    define(
        "logsigmoid", "log(sigmoid(x)).",
        lambda x: x.minimum(0) - finite_log1p((-abs(x)).exp()),
        lambda x, out_grad: out_grad * _sigmoid(-x),
        like=UNARY,
    ),
    define(
        "swish", "x * sigmoid(x), which is silu.",
        lambda x: call("silu", x),
        like=UNARY, gradient=Gradient(rule=lambda x, out_grad: call("silu_grad", x, out_grad), widen=False, accuracy=GRAD_ACCURACY),
        widen=False, accuracy=ACCURACY,
    ),
    define(
        "softplus", "log(1 + exp(beta * x)) / beta, and x where beta * x is above threshold.",
        _softplus,
        _softplus_rule,
        like=UNARY, attrs=[FloatAttr("beta", "The sharpness of the bend; not 0.", default=1), FloatAttr("threshold", "Where the function turns linear.", default=20, finite=False)],
        cases=cases_with(beta=0.5, threshold=math.inf), infer_shape=_infer_softplus,
    ),
    define(
        "softsign", "x / (1 + |x|).",
        _softsign,
        lambda x, out_grad: out_grad / (1 + abs(x)) / (1 + abs(x)),
        like=UNARY,
    ),
    define(
        "mish", "x * tanh(softplus(x)).",
        lambda x: x.maximum(-SATURATED) * _mish_gate(x)[0],
        _mish_rule,
        like=UNARY,
    ),
)
# fmt: on
