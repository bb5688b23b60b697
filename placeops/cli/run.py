"""Run a saved model, and print its outputs, each op's place and time, and what copies cost."""

import argparse
import re
import time
import warnings
from typing import Any

import numpy as np
from rich.console import Console

import placeops
from placeops.models.graph import text
from placeops.models.inputs import seeded_inputs
from placeops.registry import HALF_DTYPES, InvalidArgumentError, reason_of, require
from placeops.registry.internal import as_input
from placeops.testing.runners.imports import import_modules

from .costs import print_costs


def add_input_options(parser: argparse.ArgumentParser) -> None:
    many: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    add = parser.add_argument
    add("--input", **many, metavar="NAME=FILE", help="an .npy file for an input of the model")
    add("--shape", **many, metavar="NAME=2x3", help="the shape of a seeded input")


def add_precision_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=HALF_DTYPES, help="run the model's products in this")


def add_fallback_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fallback", choices=["cpu"], help="where a model's missing ops run")


def add_import_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that registers back ends or ops (repeatable)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="Paddle's .json or .pdmodel, an .onnx file, or torch's .pt2")
    add("--place", default="cpu")
    add_input_options(parser)
    add_import_option(parser)
    add("--seed", type=int, default=0, help="for the inputs that are not given, and any noise")
    add_fallback_option(parser)
    add_precision_option(parser)
    add("--no-optimize", action="store_true", help="run each op as the file has it, with no passes")
    add("--program", action="store_true", help="print the Program as it runs on the place")
    add("--save", metavar="FILE", help="write the outputs as .npz, in order: arr_0, arr_1, ...")


def _by_input_name(model: placeops.Model, words: list[str]) -> dict[str, str]:
    """The NAME=VALUE words as a dict. A word with no name is for the input at its position."""
    found, names = {}, list(model.inputs)
    for position, word in enumerate(words):
        name = max((x for x in names if word.startswith(f"{x}=")), key=len, default=None)
        if name is None and "=" in word:
            name = word.partition("=")[0]  # to be refused, with the names that there are
        require(name is not None or position < len(names), f"there is no input for {text(word)}.")
        found[names[position] if name is None else name] = word.removeprefix(f"{name}=")
    return found


def read_array(path: str) -> Any:
    try:  # mapped first, so that a header cannot claim more than the file holds
        return np.array(np.lib.format.open_memmap(path, mode="r"))
    except (OSError, ValueError, OverflowError) as error:
        raise InvalidArgumentError(
            f"{text(path)} is not an .npy array: {reason_of(error)}"
        ) from error


def inputs_for(model: placeops.Model, options: argparse.Namespace) -> dict[str, Any]:
    shapes = {}
    for name, word in _by_input_name(model, options.shape).items():
        is_shape = re.fullmatch(r"[0-9]{1,9}(x[0-9]{1,9})*", word)
        require(is_shape, f"a shape is written as 2x3x8, got {text(word)}.")
        shapes[name] = tuple(map(int, word.split("x")))
    given = {name: read_array(path) for name, path in _by_input_name(model, options.input).items()}
    return seeded_inputs(model, given, shapes, options.seed)


def run(options: argparse.Namespace, console: Console) -> int:
    import_modules(options.imports)
    model = placeops.load(
        options.model, optimize=not options.no_optimize, precision=options.precision
    )
    inputs = {x: as_input(y, options.place) for x, y in inputs_for(model, options).items()}
    if options.program:
        program = model.program(inputs, place=options.place)
        console.print(f"{program}\n", soft_wrap=True, markup=False)

    def timed() -> tuple[float, dict[str, Any]]:
        start = time.perf_counter()
        with warnings.catch_warnings():  # the table names each op that falls back
            warnings.filterwarnings("ignore", ".*: no kernel for ", placeops.FallbackWarning)
            outputs = model.run(
                inputs, place=options.place, fallback=options.fallback, seed=options.seed
            )
        placeops.synchronize(options.place)
        return time.perf_counter() - start, outputs

    first, outputs = timed()
    arrays = {name: placeops.to_numpy(x) for name, x in outputs.items()}
    if options.save:
        with open(options.save, "wb") as file:  # given a name, NumPy would add a suffix
            np.savez(file, *arrays.values())
    for name, x in arrays.items():
        values = np.array2string(x, precision=5, threshold=24, edgeitems=2)
        console.print(f"{text(name)}: {x.dtype}{list(x.shape)}\n{values}\n", soft_wrap=True)
    later = min(timed()[0] for _ in range(2))
    for _ in range(2):  # the first traced run plans anew
        with placeops.trace() as trace:
            timed()
    print_costs(trace, console)
    console.print(f"\n{options.place}: {later * 1e3:.2f} ms a run; the first took {first:.2f} s")
    console.print("The rows are from a traced run, which waits for each op and so takes longer.")
    return 0
