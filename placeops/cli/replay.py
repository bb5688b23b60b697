"""Run a failing input that `check` saved."""

import argparse

from rich.console import Console

from placeops.testing import replay
from placeops.testing.cases.saved import load_case
from placeops.testing.runners.imports import import_modules

from .check import add_process_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--place", help="by default, the one that failed")
    parser.add_argument("--variant", help="by default, the one that failed")
    add_process_options(parser)


def run(options: argparse.Namespace, console: Console) -> int:
    import_modules(options.imports)
    sample = load_case(options.file).sample
    tensors = (f"{name} {array.dtype}{list(array.shape)}" for name, array in sample.inputs.items())
    attrs = (f"{name}={value!r}" for name, value in sample.attrs.items())
    console.print(f"{sample.op.name}({', '.join([*tensors, *attrs])})", soft_wrap=True)
    result = replay(
        options.file,
        place=options.place,
        variant=options.variant,
        imports=options.imports,
        isolate=not options.in_process,
        timeout=options.timeout,
    )
    console.print(str(result), soft_wrap=True)
    return 0 if result.status == "passed" else 1
