"""Show which dtypes each op has on each device, or one op's schema and kernels."""

import argparse
from collections.abc import Iterator, Sequence

from rich.console import Console

import placeops
from placeops.registry import REQUIRED, OpDef

from .tables import table

SCHEMA_COLUMNS = ("", "name", "takes", "meaning")


def short_dtype(name: str) -> str:
    for long, short in (("bfloat", "bf"), ("float", "f"), ("complex", "c"), ("int", "i")):
        name = name.replace(long, short)
    return name


def support_rows(devices: Sequence[str]) -> Iterator[list[str]]:
    """A header, then for each op its dtypes on each device."""
    yield ["op", *devices]
    for op in placeops.list_ops():
        kernels = placeops.list_kernels(op)
        cells = (
            dict.fromkeys(short_dtype(k.dtype) for k in kernels if k.device == x) for x in devices
        )
        yield [op, *(" ".join(cell) or "-" for cell in cells)]


def schema_rows(op: OpDef) -> Iterator[list[str]]:
    def spelled(name: str, aliases: Sequence[str]) -> str:
        return f"{name} ({', '.join(aliases)})" if aliases else name

    for slot in op.inputs:
        dtypes = ", ".join(op.dtypes) if slot.name == op.key else slot.dtype.doc
        takes = "; ".join(
            filter(None, ["optional" * slot.optional, "a list" * slot.variadic, dtypes])
        )
        yield ["input", spelled(slot.name, slot.aliases), takes, slot.doc]
    for attr in op.attrs:
        default = "required" if attr.default is REQUIRED else f"default {attr.default!r}"
        yield [
            "attribute",
            spelled(attr.name, attr.aliases),
            f"{attr.allowed}; {default}",
            attr.doc,
        ]
    for output in op.outputs:
        notes = "; ".join(
            filter(
                None, ["optional" * output.optional, "a list" * output.variadic, output.dtype.doc]
            )
        )
        yield ["output", spelled(output.name, output.aliases), notes, output.doc]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="an op")


def run(options: argparse.Namespace, console: Console) -> int:
    if options.name is None:
        header, *rows = support_rows(placeops.list_devices())
        support = table(*header)
        for row in rows:
            support.add_row(*row)
        console.print(support)
        return 0

    op = placeops.get_op(options.name)
    console.print(f"{op.name}: {op.doc}\n")
    schema = table(*SCHEMA_COLUMNS)
    for row in schema_rows(op):
        schema.add_row(*row)
    dtypes: dict[tuple[str, str, str], list[str]] = {}
    for kernel in placeops.list_kernels(op):
        dtypes.setdefault((kernel.device, kernel.name, str(kernel.priority)), []).append(
            kernel.dtype
        )
    kernels = table("device", "variant", "priority", "dtypes")
    for variant, names in dtypes.items():
        kernels.add_row(*variant, ", ".join(names))
    console.print(schema, "", kernels)
    return 0
