"""Hands the problem in a pair of files to `check_function`."""

import contextlib
import os
import sys
from collections.abc import Sequence
from typing import Any

from placeops.registry import BackendUnavailableError, is_integer, reason_of, require

from ..function import check_function
from ..reports.report import Report
from ..runners.sweep import CheckInterrupted
from .files import File, without_kernel


def check_files(
    reference: str | os.PathLike[str],
    kernel: str | os.PathLike[str] | None = None,
    *,
    full_size: bool = False,
    keep_sizes: Sequence[int] = (),
    seed: int = 0,
    **options: Any,
) -> Report:
    """Check the `ModelNew` of one file against the `Model` of another, or of the same.

    Args:
        full_size: Do not scale a large example down.
        keep_sizes: Sizes that neither scaling nor a derived case may change.
        options: For `check_function`.
    """
    require(is_integer(seed) and 0 <= seed < 2**63, f"seed must be an integer >= 0, got {seed!r}.")
    files = File(reference, "reference"), File(kernel or reference, "kernel")
    files[0].body = without_kernel(files[0].body)
    try:
        import torch
    except ImportError as error:
        raise BackendUnavailableError(
            f"checking files needs torch; install placeops[torch].\n{reason_of(error)}"
        ) from error
    with contextlib.ExitStack() as undo:
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        if not torch.cuda.is_available() and "TRITON_INTERPRET" not in os.environ:
            os.environ["TRITON_INTERPRET"] = "1"
            undo.callback(os.environ.pop, "TRITON_INTERPRET", None)
        from .problem import load  # only now: it imports Triton, which reads that setting once

        model_new, arguments, notes = load(*files, int(seed), set(keep_sizes), full_size)
        try:
            report = check_function(model_new, **arguments, wrt=(), seed=seed, **options)
        except CheckInterrupted as interrupt:
            interrupt.report.unchecked += notes
            raise
    report.unchecked += notes
    return report
