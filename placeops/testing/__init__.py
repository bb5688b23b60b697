"""Checks kernels against float64 and finite differences, on the ops' cases or on your own data."""

from .check import check_backend, pytest_cases, replay
from .compare import Deviation, Expectation, assert_matches
from .live import DivergenceError, assert_parity, check_grad, shadow
from .page import save_html
from .report import Report, Result, load_json, save_json
from .samples import Sample, build_sample, cases_for

__all__ = [
    "Deviation",
    "DivergenceError",
    "Expectation",
    "Report",
    "Result",
    "Sample",
    "assert_matches",
    "assert_parity",
    "build_sample",
    "cases_for",
    "check_backend",
    "check_grad",
    "load_json",
    "pytest_cases",
    "replay",
    "save_html",
    "save_json",
    "shadow",
]
