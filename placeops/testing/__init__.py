"""Checks kernels against float64 and finite differences, on the ops' cases or on your own data."""

from .calls import record
from .check import check_backend, replay
from .compare import assert_matches
from .function import FunctionFailure, check_function
from .live import DivergenceError, assert_parity, check_grad, shadow
from .pytest_params import pytest_cases
from .reports.exports import save_junit, save_markdown
from .reports.page import save_html
from .reports.report import Report, Result, load_json, save_json
from .runners.sweep import CheckInterrupted
from .samples import Sample

__all__ = [
    "CheckInterrupted",
    "DivergenceError",
    "FunctionFailure",
    "Report",
    "Result",
    "Sample",
    "assert_matches",
    "assert_parity",
    "check_backend",
    "check_function",
    "check_grad",
    "load_json",
    "pytest_cases",
    "record",
    "replay",
    "save_html",
    "save_json",
    "save_junit",
    "save_markdown",
    "shadow",
]
