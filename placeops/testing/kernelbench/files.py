"""Runs the user's files a statement at a time, so that some can be changed or left out."""

import __future__

import ast
import contextlib
import copy
import io
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from placeops.registry import InvalidArgumentError, listed, reason_of, require

from ..files import read_text

INPUT_MAKERS = ("get_inputs", "get_init_inputs")
REFERENCE_NAMES = ("Model", *INPUT_MAKERS)
_DEFINITION = ast.FunctionDef | ast.ClassDef


def _names(statement: ast.stmt, use: type[ast.expr_context]) -> set[str]:
    return {x.id for x in ast.walk(statement) if isinstance(x, ast.Name) and isinstance(x.ctx, use)}


def _imported(statement: ast.stmt) -> set[str]:
    nodes = () if isinstance(statement, _DEFINITION) else ast.walk(statement)
    return {x.asname or x.name.split(".")[0] for x in nodes if isinstance(x, ast.alias)}


def _bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITION):
        return {statement.name}
    defined = {x.name for x in ast.walk(statement) if isinstance(x, _DEFINITION)}
    return _names(statement, ast.Store) | defined | _imported(statement)


def needed_by(roots: Iterable[str], body: Sequence[ast.stmt]) -> set[str]:
    """The roots, and the global names that they may read, directly or not."""
    uses, needed = [(_bound(x), _names(x, ast.Load)) for x in body], set(roots)
    while more := {x for bound, read in uses if bound & needed for x in read} - needed:
        needed |= more
    return needed


def without_kernel(body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Leaves out what only ModelNew needs, which may compile an extension each time it is run."""
    for_reference, for_kernel = needed_by(REFERENCE_NAMES, body), needed_by(["ModelNew"], body)
    absent, kept = set[str](), []
    for statement in body:
        bound, read = _bound(statement), _names(statement, ast.Load)
        if not bound & for_reference and (bound & for_kernel or read & absent):
            absent |= bound
        else:
            kept.append(statement)
    return kept


def is_size(value: Any) -> bool:
    return all(map(is_size, value)) if type(value) in (list, tuple) else type(value) is int


class File:
    """A Python file of any name, which can be run many times."""

    def __init__(self, path: str | os.PathLike[str], role: str) -> None:
        self.name, self.path = os.fspath(path), Path(path).resolve()
        self._module = f"placeops_{role}"
        lines = io.StringIO(read_text(path) + "\n", newline=None).readlines()
        source = "".join(lines)
        # Triton and tracebacks read the source through this cache.
        linecache.cache[str(self.path)] = len(source), None, lines, str(self.path)
        with self.blamed("import"):
            self.body = ast.parse(source, self.path).body
            flags = compile(source, self.path, "exec").co_flags
        self._flags = flags & __future__.annotations.compiler_flag

    @contextlib.contextmanager
    def blamed(self, action: str) -> Iterator[None]:
        """Words an error as this file's, with the line that it came from."""
        try:
            yield
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [x for x in frames if x.filename == str(self.path)]
            where = "".join(f"\nLine {x.lineno}: {x.line}" for x in own[-1:])
            raise InvalidArgumentError(
                f"cannot {action} {self.name}.{where}\n{reason_of(error)}"
            ) from error

    def run(
        self,
        body: Sequence[ast.stmt],
        mode: Callable[[], Any] = contextlib.nullcontext,
        resized: Mapping[str, tuple[Any, Any]] | None = None,
    ) -> dict[str, Any]:
        """Runs statements, and returns their globals. `resized` has old and new values of those."""
        module = sys.modules[self._module] = ModuleType(self._module)
        module.__file__, names, resized = str(self.path), vars(module), resized or {}
        for statement in body:
            code = compile(ast.Module([statement], []), self.path, "exec", self._flags)
            # An imported module outlives this run, so it must get real tensors.
            with contextlib.nullcontext() if _imported(statement) else mode():
                exec(code, names)
            for name in _bound(statement).intersection(resized):
                old, new = resized[name]
                if is_size(names.get(name)) and names[name] == old:
                    names[name] = copy.copy(new)
        return names

    def require_names(self, names: Mapping[str, Any], wanted: Sequence[str]) -> None:
        lacking = [each for each in wanted if not callable(names.get(each))]
        require(
            not lacking,
            f"{self.name} does not define {listed(lacking)}.\nThe reference file comes first, with "
            f"{listed(REFERENCE_NAMES)}; the kernel file has ModelNew.",
        )


def forget_shared_siblings(reference: Path, kernel: Path) -> None:
    """Lets the kernel import its own `utils`, if the reference has imported another."""
    for name, module in list(sys.modules.items() if reference != kernel else ()):
        top, origin = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        for entry in (top, f"{top}.py") if isinstance(origin, str) else ():
            if Path(str(origin)).is_relative_to(reference / entry) and (kernel / entry).exists():
                del sys.modules[name]
