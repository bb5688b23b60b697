"""silu: x weighted by its sigmoid."""

from ..common.activation import activation_cases, register_activation

register_activation("silu", "out = x / (1 + exp(-x)).", activation_cases())
