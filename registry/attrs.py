"""Typed attribute schemas. Each turns what a caller passed into one canonical value."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .dtypes import as_dtype, is_ml_float
from .errors import InvalidArgumentError, brief, listed, require
from .meta import TensorMeta, as_integer, is_integer
from .sizes import Size, localized

REQUIRED: Any = object()
"""The default of an attribute that every call must give."""
_INT64_MAX = 2**63 - 1


class Attr(ABC):
    """One attribute of an op. It is required without a default, and may be None if that is one."""

    name: str
    doc: str
    default: Any
    aliases: tuple[str, ...]

    def __init__(
        self, name: str, doc: str = "", *, default: Any = REQUIRED, aliases: Sequence[str] = ()
    ) -> None:
        require(not isinstance(aliases, str), f"{name}: aliases must be a list of names.")
        self.name, self.doc, self.aliases = name, doc, tuple(aliases)
        self.default = default
        if default is not REQUIRED:
            self.default = self.check(default)

    @property
    @abstractmethod
    def allowed(self) -> str:
        """The values that it takes, as a phrase for errors and docs."""

    @abstractmethod
    def convert(self, value: Any) -> Any:
        """The value as plain Python data, or None if it is not allowed."""

    def check(self, value: Any) -> Any:
        if value is None and self.default is None:
            return None
        converted = self.convert(value)
        if converted is None:
            raise InvalidArgumentError(
                f"attribute {self.name} must be {self.allowed}, "
                f"got {brief(value)} ({type(value).__name__})."
            )
        return converted

    def resolve(self, value: Any, inputs: Mapping[str, TensorMeta | None]) -> Any:
        """The canonical form of a checked value, where that depends on the inputs."""
        return value


def _bounds(minimum: float | None, maximum: float | None) -> str:
    limits = [(">=", minimum), ("<=", maximum)]
    return " and".join(f" {sign} {limit}" for sign, limit in limits if limit is not None)


def _within(value: float, minimum: float | None, maximum: float | None) -> bool:
    return (minimum is None or value >= minimum) and (maximum is None or value <= maximum)


class IntAttr(Attr):
    """A Python or NumPy integer within inclusive bounds. `True` and `2.0` are refused."""

    def __init__(
        self,
        name: str,
        doc: str = "",
        *,
        minimum: int | None = None,
        maximum: int | None = None,
        **common: Any,
    ) -> None:
        self.minimum, self.maximum = minimum, maximum
        super().__init__(name, doc, **common)

    @property
    def allowed(self) -> str:
        return "an integer" + _bounds(self.minimum, self.maximum)

    def convert(self, value: Any) -> int | None:
        if not is_integer(value) or not _within(as_integer(value), self.minimum, self.maximum):
            return None
        number: int = as_integer(value)
        is_small = type(number) is not int or abs(number) <= _INT64_MAX
        require(is_small, f"attribute {self.name} does not fit in 64 bits.")
        return number


class FloatAttr(Attr):
    """A real number within inclusive bounds. Kernels get a Python float."""

    def __init__(
        self,
        name: str,
        doc: str = "",
        *,
        minimum: float | None = None,
        maximum: float | None = None,
        finite: bool = True,
        **common: Any,
    ) -> None:
        self.minimum, self.maximum, self.finite = minimum, maximum, finite
        super().__init__(name, doc, **common)

    @property
    def allowed(self) -> str:
        kind = "a finite number" if self.finite else "a number"
        return kind + _bounds(self.minimum, self.maximum)

    def convert(self, value: Any) -> float | None:
        is_float = isinstance(value, float | np.floating) or (
            isinstance(value, np.generic) and is_ml_float(value.dtype)
        )
        if not (is_float or is_integer(value)):
            return None
        try:
            number: Any = value if type(value := localized(value)) is Size else float(value)
        except OverflowError:
            return None
        if self.finite and type(number) is float and not math.isfinite(number):
            return None
        return number if _within(number, self.minimum, self.maximum) else None


class BoolAttr(Attr):
    """True or False. 0 and 1 are refused."""

    allowed = "True or False"

    def convert(self, value: Any) -> bool | None:
        return bool(value) if isinstance(value, bool | np.bool_) else None


class ChoiceAttr(Attr):
    """One of a few words, in any letter case. `synonyms` maps other spellings onto them."""

    def __init__(
        self,
        name: str,
        doc: str = "",
        *,
        choices: Sequence[str],
        synonyms: Mapping[str, str] | None = None,
        **common: Any,
    ) -> None:
        self.spellings = {choice: choice for choice in choices} | dict(synonyms or {})
        self._by_lowercase = {word.lower(): choice for word, choice in self.spellings.items()}
        super().__init__(name, doc, **common)

    @property
    def allowed(self) -> str:
        return "one of " + listed(map(repr, self.spellings))

    def convert(self, value: Any) -> str | None:
        return self._by_lowercase.get(value.lower()) if isinstance(value, str) else None


class LayoutAttr(ChoiceAttr):
    """NCHW or NHWC: whether the channels of the first input and output are axis 1 or the last."""

    def __init__(
        self,
        name: str,
        doc: str = "Whether the channels are axis 1 or the last axis.",
        *,
        default: str = "NCHW",
        **common: Any,
    ) -> None:
        super().__init__(name, doc, choices=["NCHW", "NHWC"], default=default, **common)


class AxisAttr(IntAttr):
    """An axis of the input `of`. It may count from the end; kernels get it non-negative."""

    def __init__(self, name: str, doc: str = "", *, of: str, **common: Any) -> None:
        self.of = of
        super().__init__(name, doc, **common)

    @property
    def allowed(self) -> str:
        return f"an integer axis of {self.of}"

    def resolve(self, value: int, inputs: Mapping[str, TensorMeta | None]) -> int:
        return _resolve_axis(self.name, value, self.of, inputs)


def _resolve_axis(name: str, axis: int, of: str, inputs: Mapping[str, TensorMeta | None]) -> int:
    tensor = inputs[of]
    if tensor is None or axis is None:
        return axis
    require(
        -tensor.ndim <= axis < tensor.ndim,
        f"attribute {name} names axis {axis}, but {of} has shape {tensor.shape}.",
    )
    return axis % tensor.ndim


class IntListAttr(Attr):
    """A list or tuple of integers, which kernels get as a tuple."""

    def __init__(
        self, name: str, doc: str = "", *, minimum: int | None = None, **common: Any
    ) -> None:
        self._item = IntAttr(name, minimum=minimum)
        super().__init__(name, doc, **common)

    @property
    def allowed(self) -> str:
        return "a list of integers" + _bounds(self._item.minimum, None)

    def convert(self, value: Any) -> tuple[int, ...] | None:
        if not (
            isinstance(value, list | tuple | range)
            or (isinstance(value, np.ndarray) and value.ndim == 1)
        ):
            return None
        items = [item for item in map(self._item.convert, value) if item is not None]
        return tuple(items) if len(items) == len(value) else None


class AxesAttr(IntListAttr):
    """Distinct axes of the input `of`, in the order given. Kernels get them non-negative."""

    def __init__(self, name: str, doc: str = "", *, of: str, **common: Any) -> None:
        self.of = of
        super().__init__(name, doc, **common)

    @property
    def allowed(self) -> str:
        return f"a list of axes of {self.of}"

    def resolve(
        self, value: tuple[int, ...] | None, inputs: Mapping[str, TensorMeta | None]
    ) -> Any:
        if value is None:
            return None
        axes = tuple(_resolve_axis(self.name, axis, self.of, inputs) for axis in value)
        require(len(set(axes)) == len(axes), f"attribute {self.name} names an axis twice: {value}.")
        return axes


class DTypeAttr(ChoiceAttr):
    """A dtype in any of NumPy's spellings. Kernels get its name."""

    def convert(self, value: Any) -> str | None:
        if isinstance(value, str) and value in self.spellings:
            return value
        try:
            return super().convert(as_dtype(value).name)
        except InvalidArgumentError:
            return None
