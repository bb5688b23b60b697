"""Quantized ops. docs/quantization.md says how they fit together."""
