"""Inputs beyond an op's own cases: other sizes, random ones, a model's, and saved failures."""
