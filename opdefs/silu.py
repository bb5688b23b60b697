"""silu: x weighted by its sigmoid."""

from .gatekit import gate_cases, register_gate

register_gate("silu", "out = x / (1 + exp(-x)).", gate_cases())
