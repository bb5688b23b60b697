"""gelu, silu and the softmax family."""
