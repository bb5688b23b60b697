"""Vectors of floats for compiled code: arithmetic, loops, stores and special functions."""
