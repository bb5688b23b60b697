"""What the registry knows of tracing, which `placeops.program` implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .errors import InvalidArgumentError
from .meta import TensorMeta


class Recorder(ABC):
    """Takes the calls that are made on its symbolic values, in place of a device."""

    depth: int
    """The trace's nesting depth. A call on values of several traces goes to the innermost."""

    @abstractmethod
    def call(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]
    ) -> Any:
        """Records one call, and returns its symbolic result. `options` are those of `run_op`."""


class Symbolic:
    """An array with no values."""

    __slots__ = ("meta", "recorder")
    meta: TensorMeta
    recorder: Recorder


def recorder_of(arguments: Iterable[Any]) -> Recorder | None:
    found = None
    for argument in arguments:
        for value in argument if type(argument) in (list, tuple) else (argument,):
            if isinstance(value, Symbolic) and not (found and found.depth > value.recorder.depth):
                found = value.recorder
    return found


def unreadable(what: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{what} needs the values of a symbolic tensor, which has only a shape and a dtype.\n"
        "Inside capture, value_and_grad or a traced composite, use run_op and Tensor's methods; "
        "for a choice, use where.\nTo read a value, return it."
    )
