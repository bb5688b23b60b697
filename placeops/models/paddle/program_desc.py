"""Decodes NAME.pdmodel, which is Paddle 2's ProgramDesc. The numbers are framework.proto's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from placeops.registry import DTYPES, require

from .encoding import program_bytes
from .saved import check_op_count
from .wire import Message

_DENSE_TENSOR = 7
_DTYPE_NAMES = {each.paddle_code: name for name, each in DTYPES.items()}
_DTYPE_NAMES = {36: "uint16", 37: "uint32", 38: "uint64"} | _DTYPE_NAMES


class VarDesc(NamedTuple):
    """A dense tensor. `dtype` may be one that we lack."""

    dtype: str
    shape: list[int]
    persistable: bool


class OpDesc(NamedTuple):
    kind: str
    inputs: dict[str, list[str]]
    """The names of the variables in each slot that has any."""
    outputs: dict[str, list[str]]
    attrs: dict[str, Any]
    """A value is None if it is of a type that no op of ours takes, such as a block."""


class ProgramDesc(NamedTuple):
    variables: dict[str, VarDesc]
    ops: list[OpDesc]
    nested_ops: list[OpDesc]
    """Those in the blocks of branches and loops."""
    version: int
    """That of the Paddle which saved it: 2006002 is 2.6.2."""


class Variables(NamedTuple):
    """An attribute that is given as tensors."""

    names: list[str]


def tensor_desc(message: Message) -> tuple[str, list[int]]:
    return dtype_name(message.integer(1)), message.integers(2)


def dtype_name(code: int) -> str:
    return _DTYPE_NAMES.get(code, f"number {code}")


def _float(message: Message, number: int, code: str) -> float:
    return (0.0, *message.floats(number, code))[-1]


def _scalar(message: Message) -> Any:
    values = {1: bool(message.integer(2)), 2: message.integer(3), 3: _float(message, 4, "d")}
    return values.get(message.integer(1))


_ATTRIBUTE_READERS: dict[int, Callable[[Message], Any]] = {  # by AttrType
    0: lambda x: x.integer(3),
    1: lambda x: _float(x, 4, "f"),
    2: lambda x: x.string(5),
    3: lambda x: x.integers(6),
    4: lambda x: x.floats(7, "f"),
    5: lambda x: x.strings(8),
    6: lambda x: bool(x.integer(10)),
    7: lambda x: list(map(bool, x.integers(11))),
    9: lambda x: x.integer(13),
    11: lambda x: x.integers(15),
    12: lambda x: x.floats(16, "d"),
    13: lambda x: Variables([x.string(17)]),
    14: lambda x: Variables(x.strings(18)),
    15: lambda x: _float(x, 19, "d"),
    16: lambda x: _scalar(x.message(20)),
    17: lambda x: list(map(_scalar, x.messages(21))),
}


def _op(message: Message) -> OpDesc:
    inputs, outputs = (
        {slot.string(1): slot.strings(2) for slot in message.messages(number) if slot.count(2)}
        for number in (1, 2)
    )
    attrs = {
        each.string(1): read(each) if (read := _ATTRIBUTE_READERS.get(each.integer(2))) else None
        for each in message.messages(4)
    }
    return OpDesc(message.string(3), inputs, outputs, attrs)


def read_program_desc(path: Path) -> ProgramDesc:
    message = Message(program_bytes(path))
    check_op_count(count := message.count(1) - 1)  # a nested block counts as an op
    program = ProgramDesc({}, [], [], message.message(4).integer(1))
    require(message.count(1), "it is cut short, or not a Paddle program: it has no block.")
    for k, block in enumerate(message.messages(1)):
        check_op_count(count := count + block.count(4))
        (program.nested_ops if k else program.ops).extend(map(_op, block.messages(4)))
        for each in () if k else block.messages(3):
            if (var_type := each.message(2)).integer(1) == _DENSE_TENSOR:
                dtype, shape = tensor_desc(var_type.message(3).message(1))
                program.variables[each.string(1)] = VarDesc(dtype, shape, bool(each.integer(3)))
    return program
