"""gelu, silu and softmax."""
