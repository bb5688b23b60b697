"""Ops on other libraries' arrays. Each module imports its library, and this package none."""
