"""gelu: x weighted by the normal distribution function."""

import math

from placeops.registry import BoolAttr

from ..common.activation import activation_cases, register_activation

TANH_LINEAR = 2 * math.sqrt(2 / math.pi)
TANH_CUBIC = 0.044715 * TANH_LINEAR
"""Since (1 + tanh(u)) / 2 = sigmoid(2u), the approximate Φ is a sigmoid of this cubic."""

register_activation(
    "gelu",
    "out = x Φ(x), where Φ is the normal distribution function.",
    [*activation_cases(), *activation_cases("tanh_", approximate=True)],
    [BoolAttr("approximate", "Φ(x) ≈ (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2.", default=False)],
)
