"""The instructions as kernels of the generator: one for each op and its dtypes, never fused."""

import functools
from dataclasses import replace
from importlib import resources
from typing import Any

from placeops.kernels.loops.dialects import OPENCL_CPU, Dialect

from ..tables import EXP_LIMIT, EXP_SCALE, EXP_STEPS, ODD_STEPS, tables


def _literal(value: Any) -> str:
    return f"{float(value).hex()}f"


@functools.cache
def dialect(*, with_tables: bool, has_fast_float64: bool) -> Dialect:
    lines = [OPENCL_CPU.prelude]
    if with_tables:
        constants = {"EXP_STEPS": EXP_STEPS, "ODD_STEPS": ODD_STEPS}
        constants |= {"EXP_SCALE": _literal(EXP_SCALE), "EXP_LIMIT": _literal(EXP_LIMIT)}  # type: ignore[dict-item]
        lines += (f"#define {name} {value}" for name, value in constants.items())
        for op, table in tables().items():
            lines.append(
                f"constant float {op.upper()}_TABLE[] = {{{', '.join(map(_literal, table))}}};"
            )
        lines.append(resources.files(__package__).joinpath("tables.cl").read_text("utf-8"))
    return replace(
        OPENCL_CPU, prelude="\n".join(lines), specializes=False, has_fast_float64=has_fast_float64
    )
