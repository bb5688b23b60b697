"""Checks kernels against float64 and finite differences, on the cases that each op carries."""

from .compare import Deviation, Expectation, assert_matches
from .differences import assert_matches_differences
from .samples import Sample, build_sample, case_id, cases_for

__all__ = [
    "Deviation",
    "Expectation",
    "Sample",
    "assert_matches",
    "assert_matches_differences",
    "build_sample",
    "case_id",
    "cases_for",
]
