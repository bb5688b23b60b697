"""The renderer for C, in any `Dialect`. Every name in its text is one of ours."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from placeops.registry import DTYPES

from .code import Code, Operand, Value, Variable, bits_of
from .dialects import Dialect
from .transcendental import FUNCTIONS

_OPERATORS = ("+", "-", "*", "/", "&", "|", "^", "<<", ">>", "<", "<=", "==", "!=")
_SPELLINGS = {op: f"{{0}} {op} {{1}}" for op in _OPERATORS}
_SPELLINGS |= {"negate": "-{0}", "select": "{0} ? {1} : {2}", "^.bool": "{0} != {1}"}
_SPELLINGS |= {"&.bool": "{0} && {1}", "|.bool": "{0} || {1}"}
_MOVES = """\
#define EACH_LANE VECTORIZE for (int k = 0; k < LANES; ++k)
#ifndef LOAD
#define TILE(type, name) type name[LANES]
#define LOAD(tile, at, step, count) \\
  if (step == 1 && count == LANES) EACH_LANE tile[k] = (at)[k]; \\
  else { \\
    EACH_LANE tile[k] = *(at); \\
    if (step) ROLLED for (int k = 1; k < count; ++k) tile[k] = (at)[k * step]; \\
  }
#define STORE(lanes, at, step, count) \\
  if (step == 1 && count == LANES) EACH_LANE (at)[k] = lanes[k]; \\
  else ROLLED for (int k = 0; k < count; ++k) (at)[k * step] = lanes[k]
#endif"""
_NAME = re.compile(r"\b[a-z]\w*\d\b")
_DEFINITION = re.compile(r" *const [\w ]+ (\w+) = (.*);")
_ATOM = re.compile(r"[\w.]+(\[[^][]+\])*|\w+\([^()]*\)")
_LONGEST_INLINED = 48


class CCode(Code):
    def __init__(self, dialect: Dialect, width: int, name: str = "run") -> None:
        super().__init__(width)
        self.dialect = dialect
        self.spelled: dict[str, str] = {**_SPELLINGS, **dialect.intrinsics, **dialect.spellings}
        self._name, self._numbers, self._depth = name, itertools.count(), 1
        self._head, self._lines, self._written = dict[str, None](), list[str](), set[int]()

    def type(self, dtype: str) -> str:
        if dtype.startswith("uint"):
            return f"unsigned {self.type(dtype[1:]).removeprefix('signed ')}"
        return self.dialect.int64 if dtype == "int64" else DTYPES[dtype].c

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @contextlib.contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def named(self, name: str, value: Value) -> Value:
        return self._define(value.dtype, value.text, f"{name}_")

    def _define(self, dtype: str, expression: str, prefix: str = "v") -> Value:
        name = f"{prefix}{next(self._numbers)}"
        self.line(f"const {self.type(dtype)} {name} = {expression};")
        return Value(self, dtype, name)

    def literal(self, number: float, dtype: str) -> Value:
        if dtype.startswith("float"):
            text = f"{float(number)!r}{'f' * (dtype == 'float32')}"
        else:
            long = "L" * self.dialect.int64.count("long") * (bits_of(dtype) == 64)
            suffix = "U" * (dtype in ("uint32", "uint64")) + long
            is_lowest = number == -(2 ** (bits_of(dtype) - 1))  # whose magnitude is out of range
            text = f"{int(number) + is_lowest}{suffix}{' - 1' * is_lowest}"
        return Value(self, dtype, f"({text})" if text.startswith("-") else text)

    def apply(self, op: str, dtype: str, *operands: Value) -> Value:
        texts = [each.text for each in operands]
        if op == "convert":
            return self._define(dtype, f"({self.type(dtype)}){texts[0]}")
        spelling = self.spelled.get(f"{op}.{dtype}") or self.spelled.get(op)
        if not spelling and op in ("erf", "tanh") and self.dialect.threads == 1:
            return FUNCTIONS[op](*operands)  # which have no branch, and so become vector code
        text = spelling.format(*texts) if spelling else f"{op}({', '.join(texts)})"
        return self._define(dtype, text)

    def argument(self, at: Operand) -> Value:
        return self._define("int64", f"table[{_text(at)}]").to(self.counter)

    def group(self) -> Value:
        return self._define(self.counter, f"({self.type(self.counter)}){self.dialect.group}")

    def thread(self) -> Value:
        return self._define("int32", f"(int){self.dialect.thread}")

    def variable(self, name: str, dtype: str, *, per_lane: bool, copies: int = 0) -> Variable:
        text, is_array = f"{name}_{next(self._numbers)}", per_lane and not self.in_lanes
        self.line(f"{self.type(dtype)} {text}{f'[{copies}]' * (copies > 1)}{'[LANES]' * is_array};")
        return Variable(self, dtype, text + "[j]" * (copies > 1), is_array, copies)

    def tile(self, name: str, dtype: str, copies: int = 0) -> Variable:
        text = f"{name}_{next(self._numbers)}"
        self.line(f"TILE({self.type(dtype)}, {text}{f'[{copies}]' * (copies > 1)});")
        return Variable(self, dtype, text + "[j]" * (copies > 1), True, copies)

    def read(self, variable: Variable, flip: int) -> Value:
        lane = (f"k ^ {flip}" if flip else "k") if self.in_lanes else "0"
        return self._define(variable.dtype, variable.text + f"[{lane}]" * variable.per_lane)

    def write(self, variable: Variable, value: Value) -> None:
        each = "EACH_LANE " * (variable.per_lane and not self.in_lanes)
        self.line(f"{each}{variable.text}{'[k]' * variable.per_lane} = {value.text};")

    def pointer(self, buffer: int, dtype: str, *, is_written: bool) -> str:
        name, kind = f"p{buffer}_{dtype}", f"GLOBAL {self.type(dtype)}*"
        self._written |= {buffer} if is_written else set()
        self._head[f"  {kind} {name} = ({kind}){self.dialect.buffer.format(k=buffer)};"] = None
        return name

    def load(self, tile: Variable, buffer: int, at: Value, step: Operand, count: Operand) -> None:
        address = f"{self.pointer(buffer, tile.dtype, is_written=False)} + {at.text}"
        self.line(f"LOAD({tile.text}, {address}, {_text(step)}, {_text(count)});")

    def store(self, lanes: Variable, buffer: int, at: Value, step: Operand, count: Operand) -> None:
        address = f"{self.pointer(buffer, lanes.dtype, is_written=True)} + {at.text}"
        self.line(f"STORE({lanes.text}, {address}, {_text(step)}, {_text(count)});")

    def load_one(self, dtype: str, buffer: int, at: Value) -> Value:
        return self._define(dtype, f"{self.pointer(buffer, dtype, is_written=False)}[{at.text}]")

    def store_one(self, value: Value, buffer: int, at: Value) -> None:
        pointer = self.pointer(buffer, value.dtype, is_written=True)
        self.line(f"{pointer}[{at.text}] = {value.text};")

    @contextlib.contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        i, kind = f"i{next(self._numbers)}", self.type(self.counter)
        with self._block(
            f"ROLLED for ({kind} {i} = {_text(start)}; {i} < {_text(stop)}; {i} += {_text(step)})"
        ):
            yield Value(self, self.counter, i)

    def when(self, condition: Value) -> contextlib.AbstractContextManager[None]:
        return self._block(f"if ({condition.text})")

    @contextlib.contextmanager
    def lanes(self) -> Iterator[Value]:
        self.lane = Value(self, "int32", "k")
        with self._block("EACH_LANE"):
            yield self.lane
        self.lane = None

    @contextlib.contextmanager
    def unrolled(self, count: int) -> Iterator[Value | int]:
        if count == 1:
            yield 0
        else:
            with self._block(f"UNROLL for ({self.type(self.counter)} j = 0; j < {count}; ++j)"):
                yield Value(self, self.counter, "j")

    def exchange(self, values: Sequence[Value], mask: Value) -> Sequence[Value]:
        others = [self.holding(each, "other") for each in values]
        is_near, thread = mask < self.dialect.subgroup, self.thread()
        if "shuffle" in self.spelled:
            with self.when(is_near):
                for other, value in zip(others, values, strict=True):
                    other.set(self.apply("shuffle", value.dtype, value, mask))
        with self.when(~is_near) if "shuffle" in self.spelled else contextlib.nullcontext():
            names = [f"shared{k}_{each.dtype}" for k, each in enumerate(values)]
            self.line("BARRIER;")  # the last exchange may still be reading
            for name, value in zip(names, values, strict=True):
                self._head[f"  SHARED {self.type(value.dtype)} {name}[THREADS];"] = None
                self.line(f"{name}[{thread.text}] = {value.text};")
            self.line("BARRIER;")
            for name, other in zip(names, others, strict=True):
                other.set(self._define(other.dtype, f"{name}[{(thread ^ mask).text}]"))
        return [each.get() for each in others]

    def source(self, comment: str, buffers: int = 0, words: int = 0, functions: str = "") -> str:
        dialect = self.dialect
        parameters = "".join(
            dialect.parameter.format(k=k, const="const " * (k not in self._written))
            for k in range(buffers)
        )
        fields = {"name": self._name, "count": buffers, "words": words, "threads": dialect.threads}
        parts = [
            *(f"// {line}" for line in comment.splitlines()),
            f"#define LANES {self.width}\n#define THREADS {dialect.threads}",
            *filter(None, [dialect.prelude, _MOVES, functions]),
            dialect.entry.format(parameters=parameters, **fields),
        ]
        return "\n".join([*parts, *self._head, *_tidied(self._lines), "}\n"])


def _text(operand: Operand) -> str:
    return operand.text if isinstance(operand, Value) else str(operand)


def _tidied(lines: Sequence[str]) -> list[str]:
    """For a reader: drops unused temporaries, and writes one that is used once into its use.

    A temporary moves only within a run of them, so it passes no assignment and enters no block.
    """
    uses, kept = Counter[str](), list[str]()
    for line in reversed(lines):
        match = _DEFINITION.fullmatch(line)
        if not match or uses[match[1]]:
            uses.update(_NAME.findall(match[2] if match else line))
            kept.append(line)
    result, movable = list[str](), dict[str, tuple[int, str]]()

    def inlined(use: re.Match[str]) -> str:
        if use[0] not in movable:
            return use[0]
        position, text = movable.pop(use[0])
        result[position] = ""
        around = use.string[: use.start()].rstrip()[-2:], use.string[use.end()]
        is_alone = (around[0][-1] in "([," or around[0] == " =") and around[1] in ")],;"
        return text if is_alone or _ATOM.fullmatch(text) else f"({text})"

    for line in reversed(kept):
        # A macro or a loop's head would evaluate it again.
        if not line.lstrip().startswith(("LOAD", "STORE", "ROLLED", "EACH_LANE")):
            line = _NAME.sub(inlined, line)
        if not (match := _DEFINITION.fullmatch(line)):
            movable.clear()
        elif match[1][1:].isdigit() and uses[match[1]] == 1 and len(match[2]) <= _LONGEST_INLINED:
            movable[match[1]] = len(result), match[2]
        result.append(line)
    return list(filter(None, result))
