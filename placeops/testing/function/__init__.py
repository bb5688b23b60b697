"""`check_function`: any function against a slow, right version of it, or against an op.

With a reference, `cases` derives inputs from an `example`, with `sizes`, `indices` and `layouts`.
`judge` holds each call to its `limits`, and `against_reference` shrinks and reports.
"""

from .against_reference import FunctionFailure
from .check import check_function

__all__ = ["FunctionFailure", "check_function"]
