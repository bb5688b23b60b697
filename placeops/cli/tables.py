import sys

from rich import box
from rich.table import Column, Table

_UNBOUNDED = 10_000


def console_width() -> int | None:
    """None for a terminal's own. A pipe or a file has no edge, so there each row is one line."""
    return None if sys.stdout is not None and sys.stdout.isatty() else _UNBOUNDED


def table(*headers: str) -> Table:
    """A plain table whose cells wrap, so that nothing is cut off on a narrow terminal."""
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
