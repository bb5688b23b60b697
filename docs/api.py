"""The Python API reference. It reads the source without importing it, so it needs no torch."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parent.parent
RECORD = ROOT / "tests" / "public_api.txt"
"""It lists each public module's `__all__`, and says which members of a class are public."""
_WIDTH = 100
_RETURNED = "returned"
_HEADER = """\
# Python API

`make docs` writes this page from the source. It has every public name, and
[the promises](../CONTRIBUTING.md#two-promises) cover them all. The [glossary](glossary.md) explains
the terms, and the ops have [their own reference](reference.md). A name that several modules export
is described under the first.
"""


@functools.cache
def _package() -> griffe.Module:
    return griffe.load("placeops", search_paths=[ROOT], allow_inspection=False)


@functools.cache
def _record() -> list[str]:
    return RECORD.read_text("utf-8").splitlines()


def _resolved(member: griffe.Object | griffe.Alias) -> griffe.Object:
    return member.final_target if member.is_alias else member


def _public_members(name: str) -> dict[str, str]:
    """Each with its parameters, if it is a method."""
    matches = (re.fullmatch(rf"{re.escape(name)}\.(\w+)(.*)", line) for line in _record())
    return {each[1]: re.sub(r"^\(self(, /)?(, )?", "(", each[2]) for each in matches if each}


def _classes(module: griffe.Module) -> Iterator[griffe.Class]:
    for member in module.members.values():
        if not member.is_alias and member.is_class:
            yield member
        elif not member.is_alias and member.is_module:
            yield from _classes(member)


def _returned_class(name: str) -> griffe.Class:
    """A private class may have the same name, so the members must match too."""
    namesakes = (each for each in _classes(_package()) if name == f"{_RETURNED}.{each.name}")
    return next(each for each in namesakes if _public_members(name).keys() <= each.members.keys())


def public_names() -> dict[str, griffe.Object]:
    """Each public function, class and constant, by its first public name."""
    found = {}
    for line in _record():
        name = line.partition("(")[0].removesuffix(": class")
        owner, _, short = name.rpartition(".")
        if " " in name or name in found or owner in found:  # a flag, op, repeat or member
            continue
        if owner == _RETURNED:
            found[name] = _returned_class(name)
            continue
        value = _resolved(_package()[name.removeprefix("placeops.")])
        if value.is_module:  # griffe lets capture.py hide the function that it defines
            value = value.members.get(short)
        if value is not None:
            found[name] = value
    return found


def _parameters(parameters: griffe.Parameters) -> Iterator[str]:
    kinds, last = griffe.ParameterKind, None
    for each in parameters:
        if each.name == "self":
            continue
        if last is kinds.positional_only and each.kind is not last:
            yield "/"
        if each.kind is kinds.keyword_only and last not in (each.kind, kinds.var_positional):
            yield "*"
        last = each.kind
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        text = stars + each.name + (f": {each.annotation}" if each.annotation else "")
        yield text if stars or each.default is None else f"{text} = {each.default}"
    if last is kinds.positional_only:
        yield "/"


def _signature(name: str, parameters: griffe.Parameters, returns: object = None) -> str:
    words, end = list(_parameters(parameters)), f") -> {returns}" if returns else ")"
    line = f"{name}({', '.join(words)}{end}"
    if len(line) <= _WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {word}," for word in words), end])


def _declaration(name: str, value: griffe.Object) -> str:
    if value.is_function:
        return _signature(value.name, value.parameters, value.returns)
    is_constructed = any(line.startswith(f"{name}(") for line in _record())
    if is_constructed and len(value.parameters) > 1:
        return "class " + _signature(value.name, value.parameters)
    return f"class {value.name}"


def _markdown(docstring: str) -> str:
    """An indented section, such as `Args:`, becomes a list."""
    text = re.sub(r"^(Args|Returns|Raises):$", r"\1:\n", docstring, flags=re.MULTILINE)
    text = re.sub(r"^    (\w+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {4,}", "  ", text, flags=re.MULTILINE)


def _members(name: str, cls: griffe.Class, public: set[str]) -> Iterator[str]:
    """One that is inherited from another public class is left to that class."""
    if bases := [f"`{base}`" for base in cls.bases if str(base) not in _private_bases(cls, public)]:
        yield f"Derives from {' and '.join(bases)}.\n"
    described, others = [], []
    for short, parameters in _public_members(name).items():
        member = _resolved(cls.all_members[short]) if short in cls.all_members else None
        if member is not None and member.parent is not cls and member.parent.path in public:
            continue
        if member is not None and member.docstring:
            text = _markdown(member.docstring.value).replace("\n", "\n  ").replace("  \n", "\n")
            described.append(f"- `{short}{parameters}`: {text}\n")
        else:
            others.append(f"`{short}{parameters}`")
    if described:
        yield "".join(described)
    if others:
        yield f"{'Other members' if described else 'Members'}: {', '.join(others)}.\n"


def _private_bases(cls: griffe.Class, public: set[str]) -> list[str]:
    return [base.name for base in cls.resolved_bases if base.path not in public]


def _introduction(module: str) -> str:
    if module == _RETURNED:
        return "## Returned objects\n\nFunctions above return these. They have no name to import.\n"
    source = _package()[module.removeprefix("placeops.")] if "." in module else _package()
    summary = source.docstring.value.partition("\n\n")[0]
    return f"## {module}\n\n{summary}\n"


def page() -> str:
    names = public_names()
    public = {each.path for each in names.values()}
    modules: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: name.startswith(_RETURNED)):
        modules.setdefault(name.rpartition(".")[0], []).append(name)
    parts = [_HEADER]
    for module, listed in modules.items():
        parts.append(_introduction(module))
        for name in sorted(listed, key=lambda name: (not names[name].is_function, name.lower())):
            value = names[name]
            parts.append(f"### {value.name}\n")
            if not value.is_attribute:
                parts.append(f"```py\n{_declaration(name, value)}\n```\n")
            if value.docstring:
                parts.append(_markdown(value.docstring.value) + "\n")
            if value.is_class:
                parts.extend(_members(name, value, public))
    return "\n".join(parts)
