from rich import box
from rich.table import Column, Table


def table(*headers: str) -> Table:
    """A plain table whose cells wrap, so that nothing is cut off on a narrow terminal."""
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
