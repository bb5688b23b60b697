"""`check_function`: any function against a slow, right version of it, or against an op.

With a reference, an `example` stands in for an op's declaration, and `resize` infers the rest of
it. `callee` fits the arguments to a function, a module or a C function. From there on the cases,
limits, trials and shrinking are those of any op.
"""

from .against_reference import FunctionFailure
from .check import check_function

__all__ = ["FunctionFailure", "check_function"]
