"""The kernel generator."""
