"""Writes the op reference, the API reference and the README's support table: `make docs`."""

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import placeops
from docs import api
from placeops.cli.ops import SCHEMA_COLUMNS, schema_rows, short_dtype, support_rows
from placeops.opdefs import COMPOSED, KERNEL_OPS, PRIMITIVES
from placeops.registry import STORAGE_DTYPES

ROOT = Path(__file__).parent.parent
DEVICES = ("cpu", "gpu", "npu")
"""The built-in ones, whatever plug-ins are installed."""
_SUPPORT = re.compile(r"(?<=<!-- support -->\n).*?(?=<!-- /support -->)", re.DOTALL)


def escaped(text: str) -> str:
    return re.sub(r"([|*<])", r"\\\1", text)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(escaped, line))} |\n" for line in lines)


@functools.cache
def _support() -> list[list[str]]:
    return list(support_rows(DEVICES))


def short_support() -> str:
    """The ops that are not primitives, with those whose support is the same on one line."""
    header, *rows = _support()
    stored = "|".join(map(short_dtype, STORAGE_DTYPES))
    cells = {op: tuple(re.sub(f" ({stored})", "", x) for x in rest) for op, *rest in rows}
    alike: dict[tuple[str, ...], list[str]] = {}
    for op in KERNEL_OPS:
        gradient = cells.get(f"{op}_grad")
        floats = tuple(re.sub(r" (i32|i64|bool)", "", each) for each in cells[op])
        note = "no" if gradient is None else "yes" if gradient == floats else "in part"
        alike.setdefault((*cells[op], note), []).append(op)
    return table([*header, "gradient"], ([", ".join(ops), *key] for key, ops in alike.items()))


def section(name: str) -> str:
    op = placeops.get_op(name)
    text = f"### {name}\n\n{escaped(op.doc)}\n\n"
    if op.aliases:
        text += f"Also named {', '.join(op.aliases)}.\n\n"
    text += table(SCHEMA_COLUMNS, schema_rows(op))
    if op.gradient is not None:
        grad = placeops.get_op(f"{name}_grad")
        inputs = ", ".join(slot.name + "?" * slot.optional for slot in grad.inputs)
        text += f"\n`{grad.name}({inputs})` gives {', '.join(grad.output_names)}.\n"
        if op.gradient.rule is not None:
            text += "It is computed from other ops, so a device needs no kernel for it.\n"
        if op.gradient.doc:
            text += f"{escaped(op.gradient.doc)}\n"
    return text


def reference() -> str:
    header, *rows = _support()
    built_in = (row for row in rows if row[0] in KERNEL_OPS + PRIMITIVES + COMPOSED)
    return "\n".join(
        [
            "# Op reference\n",
            "`make docs` writes this page from the registry; `placeops ops` prints the same.",
            "[Ops](ops.md) has the contracts.\n",
            "- A name in brackets is an alias, and `?` marks an optional input.",
            "- One input, or an attribute `dtype`, lists the op's dtypes. A tensor that names no",
            "  dtype of its own must have the same one.",
            "- A grad op takes the attributes of its forward op. Its input `NAME_grad` is the",
            "  loss's gradient in that output, and its output `NAME_grad` is like that input.\n",
            "## Support\n",
            table(header, built_in),
            "## Ops\n",
            *map(section, KERNEL_OPS),
            "## Composed ops\n",
            *map(section, sorted(COMPOSED)),
            "## Primitives\n",
            *map(section, sorted(PRIMITIVES)),
        ]
    )


def pages() -> dict[Path, str]:
    readme, found = _SUPPORT.subn(
        lambda _: short_support(), (ROOT / "README.md").read_text("utf-8")
    )
    if found != 1:
        raise SystemExit("README.md must have one pair of support markers.")
    return {
        ROOT / "README.md": readme,
        ROOT / "docs" / "reference.md": reference(),
        ROOT / "docs" / "api.md": api.page(),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
