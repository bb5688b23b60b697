"""The renderer for LLVM's IR, with explicit vectors. Only `transcendental` may fuse two ops.

The kernel is `void run(ptr buffers, ptr table, i64 group)`, where `buffers` lists their addresses.
"""

import contextlib
import itertools
import struct
from collections.abc import Iterator

from .code import COMPARISONS, Code, Operand, Value, Variable, bits_of, smaller
from .transcendental import FUNCTIONS

_FLOATS = {"float16": "half", "float32": "float", "float64": "double", "bool": "i1"}
# For floats, for signed integers, and for unsigned ones and bools.
_INSTRUCTIONS = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "fmod": ("frem", "", ""),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}


def _kind(dtype: str) -> int:
    return 0 if dtype.startswith("float") else 1 if dtype.startswith("int") else 2


def _scalar(dtype: str) -> str:
    return _FLOATS.get(dtype) or f"i{dtype.lstrip('uint')}"


class LlvmCode(Code):
    """A Value's text is its type and its name, as an operand is written."""

    def __init__(self, width: int, *, converts_float16: bool) -> None:
        super().__init__(width)
        self.spelled = ("from_float16", "to_float16") if converts_float16 else ()
        self._entry, self._lines, self._declared = list[str](), list[str](), dict[str, str]()
        self._numbers, self._may_contract = itertools.count(), False

    def _type(self, dtype: str, is_vector: bool) -> str:
        return f"<{self.width} x {_scalar(dtype)}>" if is_vector else _scalar(dtype)

    def _emit(self, dtype: str, is_vector: bool, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return Value(self, dtype, f"{self._type(dtype, is_vector)} {name}")

    def _shuffle(self, x: Value, lanes: list[int]) -> Value:
        order = f"<{self.width} x i32> <{', '.join(f'i32 {k}' for k in lanes)}>"
        return self._emit(x.dtype, True, f"shufflevector {x.text}, {x.text}, {order}")

    def _splat(self, x: Value) -> Value:
        if x.text.startswith("<"):
            return x
        insert = f"insertelement {self._type(x.dtype, True)} poison, {x.text}, i32 0"
        return self._shuffle(self._emit(x.dtype, True, insert), [0] * self.width)

    def _call(self, function: str, result: str, *arguments: str) -> str:
        types = ", ".join(each.rpartition(" ")[0] for each in arguments)
        self._declared[function] = f"declare {result} @llvm.{function}({types})"
        return f"call {result} @llvm.{function}({', '.join(arguments)})"

    def _suffix(self, dtype: str, is_vector: bool) -> str:
        return f"{f'v{self.width}' * is_vector}{'ifi'[dtype.startswith('float')]}{bits_of(dtype)}"

    def literal(self, number: float, dtype: str) -> Value:
        text = f"0x{struct.pack('>d', number).hex()}" if _kind(dtype) == 0 else int(number)
        return Value(self, dtype, f"{_scalar(dtype)} {text}")

    def apply(self, op: str, dtype: str, *operands: Value) -> Value:
        if op in FUNCTIONS:
            self._may_contract = True
            value = FUNCTIONS[op](*operands)
            self._may_contract = False
            return self.apply("arithmetic.fence", dtype, value)
        if op in self.spelled:
            if op == "from_float16":
                return operands[0].view("float16").to(dtype)
            # Or LLVM would do the arithmetic in float16, through routines that nothing links.
            return self.apply("arithmetic.fence", "float32", *operands).to("float16").view(dtype)
        if op == "mul_hi":
            return (operands[0].to("uint128") * operands[1].to("uint128") >> 64).to(dtype)
        is_vector = any(x.text.startswith("<") for x in operands)
        texts = [(self._splat(x) if is_vector else x).text for x in operands]
        source, result = operands[0].dtype, self._type(dtype, is_vector)
        if op in _INSTRUCTIONS:
            flags = " contract" * (self._may_contract and _kind(dtype) == 0)
            name, second = _INSTRUCTIONS[op][_kind(source)], texts[1].rpartition(" ")[2]
            text = f"{name}{flags * (op not in COMPARISONS)} {texts[0]}, {second}"
        elif op in ("select", "negate"):
            text = f"{'select' if op == 'select' else 'fneg'} {', '.join(texts)}"
        elif op == "convert" or op.startswith("as_"):
            cast = _conversion(source, dtype) if op == "convert" else "bitcast"
            text = f"{cast} {texts[0]} to {result}"
        else:
            function = f"{op.removeprefix('libm_')}.{self._suffix(dtype, is_vector)}"
            text = self._call(function, result, *texts)
        return self._emit(dtype, is_vector, text)

    def _index(self, number: Operand) -> Value:
        return number if isinstance(number, Value) else self.literal(number, "int64")

    def _element(self, base: str, dtype: str, at: Operand) -> str:
        text = f"getelementptr {_scalar(dtype)}, {base}, {self._index(at).text}"
        return f"ptr {self._emit(dtype, False, text).text.rpartition(' ')[2]}"

    def _address(self, buffer: int, dtype: str, at: Value) -> str:
        lines = f"%a{buffer} = getelementptr ptr, ptr %buffers, i64 {buffer}"
        if lines not in self._entry:
            self._entry += lines, f"%b{buffer} = load ptr, ptr %a{buffer}"
        return self._element(f"ptr %b{buffer}", dtype, at)

    def argument(self, at: Operand) -> Value:
        return self._emit("int64", False, f"load i64, {self._element('ptr %table', 'int64', at)}")

    def group(self) -> Value:
        return Value(self, "int64", "i64 %group")

    def variable(self, name: str, dtype: str, *, per_lane: bool, copies: int = 0) -> Variable:
        text = f"%{name}.{next(self._numbers)}"
        self._entry.append(f"{text} = alloca {self._type(dtype, per_lane)}")
        return Variable(self, dtype, f"ptr {text}", per_lane, 0)

    def _whole(self, x: Variable) -> Value:
        return self._emit(x.dtype, x.per_lane, f"load {self._type(x.dtype, x.per_lane)}, {x.text}")

    def read(self, variable: Variable, flip: int) -> Value:
        value = self._whole(variable)
        if variable.per_lane and not self.in_lanes:
            return self._emit(value.dtype, False, f"extractelement {value.text}, i32 0")
        return self._shuffle(value, [k ^ flip for k in range(self.width)]) if flip else value

    def write(self, variable: Variable, value: Value) -> None:
        value = self._splat(value) if variable.per_lane else value
        self._lines.append(f"store {value.text}, {variable.text}")

    def _move(self, ends: tuple[str, ...], kind: str) -> None:
        source, target = ends
        name = f"%v{next(self._numbers)}"
        self._lines += (
            f"{name} = load {kind}, {source}, align 1",
            f"store {kind} {name}, {target}, align 1",
        )

    def _transfer(self, lanes: Variable, address: str, count: Operand, *, loads: bool) -> None:
        """A part of a vector goes through the stack, in pieces: AVX2 masks a store slowly."""
        dtype, vector, order = lanes.dtype, self._type(lanes.dtype, True), 1 if loads else -1
        if not isinstance(count, Value):
            self._move((address, lanes.text)[::order], vector)
            return
        with self.when(count.equals(self.width)):
            self._move((address, lanes.text)[::order], vector)
        with self.when(count.differs(self.width)):
            if loads and bits_of(dtype) >= 32:
                with self.lanes() as lane:
                    mask = lane < count.to("int32")
                arguments = address, "i32 1", mask.text, f"{vector} zeroinitializer"
                name = f"masked.load.{self._suffix(dtype, True)}.p0"
                lanes.set(self._emit(dtype, True, self._call(name, vector, *arguments)))
                return
            spare = self.tile("spare", dtype)
            self.write(spare, self.literal(0, dtype) if loads else self._whole(lanes))
            for size in (1 << bit for bit in range(self.width.bit_length() - 1)):
                with self.when((count & size).differs(0)):
                    first = count & -2 * size
                    ends = tuple(self._element(x, dtype, first) for x in (address, spare.text))
                    self._move(ends[::order], f"<{size} x {_scalar(dtype)}>")
            if loads:
                self.write(lanes, self._whole(spare))

    def _strided(self, at: Value, step: Operand, count: Operand) -> Iterator[tuple[int, Value]]:
        """Each lane with its offset, from the last.

        Those that are not in use share the offset of the last that is, which so overwrites them.
        """
        last = self._index(count) - 1
        for k in reversed(range(self.width)):
            yield k, at + smaller(last, k) * step

    def load(self, tile: Variable, buffer: int, at: Value, step: Operand, count: Operand) -> None:
        dtype = tile.dtype
        if step == 0:
            self.write(tile, self.load_one(dtype, buffer, at))
        elif step == 1:
            self._transfer(tile, self._address(buffer, dtype, at), count, loads=True)
        else:
            lanes = Value(self, dtype, f"{self._type(dtype, True)} poison")
            for k, own in self._strided(at, step, count):
                one = self.load_one(dtype, buffer, own)
                lanes = self._emit(dtype, True, f"insertelement {lanes.text}, {one.text}, i32 {k}")
            self.write(tile, lanes)

    def store(self, lanes: Variable, buffer: int, at: Value, step: Operand, count: Operand) -> None:
        if step == 1:
            self._transfer(lanes, self._address(buffer, lanes.dtype, at), count, loads=False)
            return
        whole = self._whole(lanes)
        for k, own in self._strided(at, step, count):
            one = self._emit(lanes.dtype, False, f"extractelement {whole.text}, i32 {k}")
            self.store_one(one, buffer, own)

    def prefetch(self, tile: Variable, buffer: int, at: Value) -> None:
        arguments = self._address(buffer, tile.dtype, at), "i32 0", "i32 3", "i32 1"
        self._lines.append(self._call("prefetch.p0", "void", *arguments))

    def load_one(self, dtype: str, buffer: int, at: Value) -> Value:
        address = self._address(buffer, dtype, at)
        return self._emit(dtype, False, f"load {_scalar(dtype)}, {address}, align 1")

    def store_one(self, value: Value, buffer: int, at: Value) -> None:
        self._lines.append(f"store {value.text}, {self._address(buffer, value.dtype, at)}, align 1")

    @contextlib.contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        counter, label = self.variable("i", "int64", per_lane=False), f"loop{next(self._numbers)}"
        counter.set(start)
        self._lines += f"br label %{label}", f"{label}:"
        index = counter.get()
        with self.when(index < stop):
            yield index
            counter.set(index + step)
            self._lines += f"br label %{label}", f"{label}.unreached:"

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        if condition.text.startswith("<"):
            mask = f"bitcast {condition.text} to i{self.width}"
            condition = self._emit(f"uint{self.width}", False, mask).differs(0)
        label = f"if{next(self._numbers)}"
        self._lines += f"br {condition.text}, label %{label}, label %{label}.end", f"{label}:"
        yield
        self._lines += f"br label %{label}.end", f"{label}.end:"

    @contextlib.contextmanager
    def lanes(self) -> Iterator[Value]:
        numbers = ", ".join(f"i32 {k}" for k in range(self.width))
        self.lane = self._emit("int32", True, f"freeze <{self.width} x i32> <{numbers}>")
        yield self.lane
        self.lane = None

    def source(self, comment: str) -> str:
        body = (
            x if x.endswith(":") else f"  {x}" for x in [*self._entry, *self._lines, "ret void"]
        )
        head = "define void @run(ptr noalias %buffers, ptr noalias %table, i64 %group) nounwind {"
        remarks = (f"; {line}" for line in comment.splitlines())
        return "\n".join([*remarks, *self._declared.values(), head, *body, "}\n"])


def _conversion(source: str, target: str) -> str:
    kinds = _kind(source), _kind(target)
    if kinds[0] and not kinds[1]:
        return "sitofp" if kinds[0] == 1 else "uitofp"
    if kinds[1] and not kinds[0]:
        return "fptosi" if kinds[1] == 1 else "fptoui"
    old, new = (int(x.lstrip("abfilnotu") or 1) for x in (source, target))
    if old == new:
        return "bitcast"
    return ("fpext", "sext", "zext")[kinds[0]] if new > old else "trunc" if kinds[0] else "fptrunc"
