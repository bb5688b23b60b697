"""Replays a captured Program as CUDA graphs, with its intermediate values in an arena."""
