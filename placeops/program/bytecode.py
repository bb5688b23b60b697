"""Reads the names that a function's code uses."""

import dis
import functools
import itertools
import types

LOOKUPS = frozenset(
    {"getattr", "hasattr", "attrgetter", "vars", "__dict__", "asdict", "astuple", "MATCH_CLASS"}
)
"""Code that has one of these may read any attribute."""
_KINDS = {
    **dict.fromkeys(["LOAD_GLOBAL", "LOAD_NAME"], "variable"),
    **dict.fromkeys(["LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"], "attribute"),
    "LOAD_METHOD": "method",
    **dict.fromkeys(["STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"], "assigned"),
    "IMPORT_NAME": "module",
    "LOAD_CONST": "text",
}


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> dict[str, set[str]]:
    """The names of each kind that some code uses, or that the functions within it do."""
    names = {kind: set[str]() for kind in _KINDS.values()}
    for each, following in itertools.pairwise(dis.get_instructions(code)):
        if each.opname in _KINDS and isinstance(each.argval, str):
            is_method = "NULL|self" in each.argrepr  # from Python 3.12 on
            names["method" if is_method else _KINDS[each.opname]].add(each.argval)
            if each.opname == "LOAD_CONST" and following.opname in ("STORE_SUBSCR", "COPY"):
                names["assigned"].add(each.argval)  # x["key"] = or +=
        elif each.opname in LOOKUPS:
            names["attribute"].add(each.opname)
        elif isinstance(each.argval, types.CodeType):
            for kind, inner in names_in(each.argval).items():
                names[kind] |= inner
    return names
