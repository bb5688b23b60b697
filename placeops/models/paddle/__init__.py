"""Reads the programs that Paddle 3 saves."""
