"""Compile every hand-written CPU kernel now, so that no later call has to."""

import argparse
import time
import warnings

from rich.console import Console
from rich.progress import track

from placeops.kernels.cpu.tuned.registration import numba_problem
from placeops.registry import BackendUnavailableError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace, console: Console) -> int:
    with warnings.catch_warnings(action="ignore"):
        if problem := numba_problem():
            raise BackendUnavailableError(f"Numba cannot be used: {problem}")
    from placeops.kernels.cpu.tuned.runtime.warmup import compilations

    start, steps = time.monotonic(), compilations()
    for step in track(
        steps, "Compiling", console=console, transient=True, disable=not console.is_terminal
    ):
        step()
    console.print(f"{len(steps)} kernels are ready, after {time.monotonic() - start:.1f} s.")
    return 0
