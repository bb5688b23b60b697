"""The symbolic tensor. Its operators and methods follow NumPy's, and each records a built-in op."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from placeops.registry import (
    Array,
    DType,
    InvalidArgumentError,
    Shape,
    TensorMeta,
    always_equal,
    as_dtype,
    broadcast_shapes,
    compute_dtype,
    is_complex,
    is_inexact,
    is_integer,
    is_symbolic,
    require,
    rounded,
    slice_span,
)
from placeops.registry.internal import (
    NAMESPACE,
    Symbolic,
    brief,
    from_literal,
    printing_symbols,
    recorder_of,
    unreadable,
)

from .storage import frozen

if TYPE_CHECKING:
    from .tracer import Tracer

Axes: TypeAlias = int | Sequence[int] | None
Operand: TypeAlias = "Tensor | Array | complex"

_OPERATORS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "truediv",
    "power": "pow",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "matmul": "matmul",
    "bitwise_and": "and",
    "bitwise_or": "or",
}
_REFLECTED = {ufunc: f"__r{name}__" for ufunc, name in _OPERATORS.items()} | {
    "less": "__gt__",
    "less_equal": "__ge__",
    "greater": "__lt__",
    "greater_equal": "__le__",
    "equal": "__eq__",
    "not_equal": "__ne__",
}


@functools.lru_cache(maxsize=1024)
def _scalar(number: complex, text: str, dtype: DType) -> Array:
    """One array for each number, so that traces share it. `text` tells -0.0 from 0.0."""
    array = np.array(rounded(number.real if not is_complex(dtype) else number, dtype))
    fits = is_inexact(dtype) and (is_complex(dtype) or not isinstance(number, complex))
    fits = fits and (array == array or number != number)  # float8_e4m3fn overflows to NaN
    require(fits or array == number, f"{dtype} cannot hold {text}; convert the tensor with astype.")
    return frozen(array)


def _binary(op: str, *, reflected: bool = False) -> Callable[["Tensor", Operand], "Tensor"]:
    def method(self: "Tensor", other: Operand) -> "Tensor":
        pair = self, self._operand(other)
        return self._call(op, *(pair[::-1] if reflected else pair))

    return method


def _unary(op: str) -> Callable[["Tensor"], "Tensor"]:
    return lambda self: self._call(op, self)


def _reduction(op: str) -> Callable[..., "Tensor"]:
    def method(self: "Tensor", axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        axes = range(self.ndim) if axis is None else [axis] if is_integer(axis) else axis
        return self._call(op, self, axes=axes, keep_dims=keepdims)

    return method


def _unreadable(what: str) -> Callable[..., NoReturn]:
    def method(self: "Tensor", *args: Any, **kwargs: Any) -> NoReturn:
        raise unreadable(what)

    return method


class Tensor(Symbolic):
    """Stands for an array while a function is traced. Pass it to `run_op` as you would the array.

    A Python number takes the tensor's dtype. Two tensors must have the same: nothing is cast.
    """

    __slots__ = ("_narrow", "value")
    recorder: "Tracer"

    def __init__(self, tracer: "Tracer", value: int, meta: TensorMeta) -> None:
        self.recorder, self.value, self.meta = tracer, value, meta
        self._narrow: Tensor | None = None

    def _call(self, op: str, *inputs: Any, **attrs: Any) -> "Tensor":
        recorder = recorder_of(inputs) or self.recorder
        result: Tensor = recorder.call(NAMESPACE + op, inputs, attrs, {})
        return result

    def _operand(self, other: Operand) -> Any:
        other = int(other) if isinstance(other, np.integer) else other
        if isinstance(other, int) and is_symbolic(other):
            return self._call("full", shape=(), fill_value=other, dtype=self.dtype)
        if isinstance(other, int | float | complex):  # np.float64 too, as from np.sqrt(2)
            return _scalar(other, repr(other), self.dtype)
        return other

    @property
    def shape(self) -> Shape:
        return self.meta.shape

    @property
    def dtype(self) -> DType:
        return self.meta.dtype

    @property
    def ndim(self) -> int:
        return self.meta.ndim

    @property
    def size(self) -> int:
        return self.meta.size

    def __len__(self) -> int:
        require(self.shape, "a tensor of shape () has no length.")
        return self.shape[0]

    def __repr__(self) -> str:
        with printing_symbols():
            return f"Tensor({self.dtype}{list(self.shape)})"

    # Arithmetic

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", reflected=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", reflected=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", reflected=True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", reflected=True)
    __rpow__ = _binary("pow", reflected=True)
    maximum, minimum, div_no_nan = _binary("maximum"), _binary("minimum"), _binary("div_no_nan")
    abs = __abs__ = _unary("abs")
    sqrt, exp, log, erf = _unary("sqrt"), _unary("exp"), _unary("log"), _unary("erf")
    sin, cos, tanh, floor = _unary("sin"), _unary("cos"), _unary("tanh"), _unary("floor")
    sum, max, _mean = _reduction("reduce_sum"), _reduction("reduce_max"), _reduction("reduce_mean")
    detach = _unary("stop_gradient")

    def __pos__(self) -> "Tensor":
        return self

    def __neg__(self) -> "Tensor":
        # A complex product would make NaN of 0 * inf.
        return complex(-0.0, -0.0) - self if is_complex(self.dtype) else self * -1

    def __pow__(self, exponent: Operand) -> "Tensor":
        is_square = isinstance(exponent, int | float) and exponent == 2  # pow rounds more
        return self * self if is_square else self._call("pow", self, self._operand(exponent))

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        """The mean of nothing is NaN, where the primitive gives 0."""
        mean = self._mean(axis, keepdims=keepdims)
        return mean + math.nan if mean.size and not self.size else mean

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        return self._reversed().max(axis, keepdims=keepdims)._reversed()

    def _reversed(self) -> "Tensor":
        """Map the values so that their order is reversed. -1 - x cannot overflow, as -x can."""
        return -self if is_inexact(self.dtype) else ~self if self.dtype == bool else -1 - self

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> "Tensor":
        return self._call("argmax", self, axis=axis, keepdim=keepdims)

    def conj(self) -> "Tensor":
        return self._call("conj", self) if is_complex(self.dtype) else self

    @property
    def real(self) -> "Tensor":
        return self._call("real", self) if is_complex(self.dtype) else self

    def matmul(
        self, other: Operand, *, transpose_x: bool = False, transpose_y: bool = False
    ) -> "Tensor":
        return self._call("matmul", self, other, transpose_x=transpose_x, transpose_y=transpose_y)

    def __matmul__(self, other: Any) -> "Tensor":
        return with_vectors(Tensor.matmul, self, self._lifted(other))

    def __rmatmul__(self, other: Any) -> "Tensor":
        return with_vectors(Tensor.matmul, self._lifted(other), self)

    def _lifted(self, other: Any) -> "Tensor":
        return other if isinstance(other, Tensor) else self.constant(other)

    # Comparisons and masks

    __eq__ = _binary("equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __lt__, __gt__ = _binary("less"), _binary("less", reflected=True)
    __le__, __ge__ = _binary("less_equal"), _binary("greater_equal")
    __ne__ = _binary("not_equal")  # type: ignore[assignment]

    def _mask(self, operator: str) -> "Tensor":
        require(self.dtype == bool, f"{operator} takes bool tensors, got {self.dtype}.")
        return self

    def __invert__(self) -> "Tensor":
        return self._call("logical_not", self._mask("~"))

    def __and__(self, other: Operand) -> "Tensor":
        return self._call("logical_and", self._mask("&"), self._operand(other))

    def __or__(self, other: Operand) -> "Tensor":
        return self._call("logical_or", self._mask("|"), self._operand(other))

    __rand__, __ror__ = __and__, __or__

    def where(self, condition: Operand, other: Operand) -> "Tensor":
        """This tensor where the condition holds, and `other` elsewhere."""
        return self._call("where", condition, self, self._operand(other))

    # Making and moving values

    def constant(self, values: Any) -> "Tensor":
        """An array as a tensor. Numbers and lists of them take this tensor's dtype."""
        if isinstance(values, list | tuple):
            return self.recorder.lift(from_literal("a constant", values, self.dtype))
        return self.recorder.lift(self._operand(values))

    def full(self, value: float, shape: Shape | None = None) -> "Tensor":
        """A tensor of this dtype, and by default of this shape, filled with one value."""
        shape = self.shape if shape is None else shape
        return self._call("full_like", self.constant(0), value=value, shape=shape)

    def arange(
        self, start: float, end: float | None = None, step: float = 1, *, dtype: Any = None
    ) -> "Tensor":
        """As NumPy's, and by default in this dtype. Its bounds may be symbolic sizes."""
        return self._call("arange", start=start, end=end, step=step, dtype=dtype or self.dtype)

    def copy(self) -> "Tensor":
        return self._call("cast", self, dtype=self.dtype)

    def astype(self, dtype: Any) -> "Tensor":
        """As NumPy's with copy=False."""
        dtype = as_dtype(dtype)
        if dtype == self.dtype:
            return self
        if self._narrow is not None and self._narrow.dtype == dtype:
            return self._narrow
        result = self._call("cast", self, dtype=dtype)
        result._narrow = self if dtype == compute_dtype(self.dtype) else None
        return result

    def reshape(self, *shape: Any) -> "Tensor":
        shape = _sizes(shape)
        return self if always_equal(shape, self.shape) else self._call("reshape", self, shape=shape)

    def transpose(self, *perm: Any) -> "Tensor":
        perm = _sizes(perm) or tuple(reversed(range(self.ndim)))
        if sorted(perm) == list(range(self.ndim)):
            kept = [axis for axis in perm if not always_equal(self.shape[axis], 1)]
            if kept == sorted(kept):
                return self.reshape([self.shape[axis] for axis in perm])
        return self._call("transpose", self, perm=perm)

    @property
    def T(self) -> "Tensor":  # noqa: N802
        return self.transpose()

    @property
    def mT(self) -> "Tensor":  # noqa: N802
        return self.transpose(*range(self.ndim - 2), self.ndim - 1, self.ndim - 2)

    def broadcast_to(self, shape: Shape) -> "Tensor":
        shape = tuple(shape)
        if broadcast_shapes(self.shape, shape) != shape:
            raise InvalidArgumentError(f"{self.shape} does not broadcast to {shape}.")
        if always_equal((1,) * (len(shape) - self.ndim) + self.shape, shape):
            return self.reshape(shape)
        return self._call("expand", self, shape=shape)

    def take(self, indices: Operand, axis: int) -> "Tensor":
        return self._call("gather", self, indices, axis=axis)

    def __getitem__(self, index: Any) -> "Tensor":
        """Index by integers, slices, None and ..., or by one array of non-negative indices."""
        items = list(index) if isinstance(index, tuple) else [index]
        taken = sum(item is not None and item is not ... for item in items)
        dots = [k for k, item in enumerate(items) if item is ...] or [len(items)]
        if taken > self.ndim or len(dots) > 1:  # not `require`: printing a size reads its value
            raise InvalidArgumentError(f"{brief(index)} cannot index shape {self.shape}.")
        items[dots[0] : dots[0] + 1] = [slice(None)] * (self.ndim - taken)
        arrays = [x for x in items if not (x is None or isinstance(x, slice) or is_integer(x))]
        require(
            not arrays or len(arrays) + sum(map(is_integer, items)) == 1,
            "an array of indices goes only with slices; index in two steps.",
        )
        spans, shape, sizes, axis = [], [], iter(self.shape), 0
        for item in items:
            if item is None:
                shape.append(1)
                continue
            size = next(sizes)
            if is_integer(item):
                if not -size <= item < size:
                    raise InvalidArgumentError(
                        f"index {item} is out of range for an axis of {size}."
                    )
                spans.append((slice_span(size, slice(item, None))[0], 1, 1))
                continue
            axis = axis if isinstance(item, slice) else len(shape)
            spans.append(slice_span(size, item if isinstance(item, slice) else slice(None)))
            shape.append(spans[-1][1])
        result = self._sliced(spans).reshape(shape)
        if arrays and _is_mask(arrays[0]):
            raise unreadable("indexing by a mask")
        return result.take(arrays[0], axis) if arrays else result

    def _sliced(self, spans: Sequence[tuple[int, int, int]]) -> "Tensor":
        """Take a (start, count, step) along each axis."""
        cut = {}
        for axis, (size, (start, count, step)) in enumerate(zip(self.shape, spans, strict=True)):
            if not (always_equal(count, size) and (step > 0 or size <= 1)):
                end = start + (count - 1) * step + (1 if step > 0 else -1)
                is_to_the_front = step < 0 and end < 0
                cut[axis] = (
                    (start, -1 - size if is_to_the_front else end, step) if count else (0, 0, 1)
                )
        if not cut:
            return self
        starts, ends, strides = zip(*cut.values(), strict=True)
        return self._call("slice", self, axes=list(cut), starts=starts, ends=ends, strides=strides)

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[k] for k in range(len(self)))

    # What would need its values

    __bool__ = _unreadable("`if`, `while`, `and` or `or`")
    __float__ = __int__ = __index__ = __complex__ = item = tolist = _unreadable("a Python number")
    __array__ = __dlpack__ = _unreadable("an array")

    def __format__(self, spec: str) -> str:
        if spec:
            raise unreadable("formatting")
        return repr(self)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise InvalidArgumentError("a symbolic tensor cannot be changed; use where or concat.")

    def __array_function__(self, function: Any, *_: Any) -> NoReturn:
        raise unreadable(f"numpy.{function.__name__}")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """NumPy's operators come here when an array is on their left."""
        if (
            ufunc.__name__ in _REFLECTED
            and method == "__call__"
            and not kwargs
            and inputs[1] is self
        ):
            return getattr(self, _REFLECTED[ufunc.__name__])(inputs[0])
        raise unreadable(f"numpy.{ufunc.__name__}")


def _is_mask(index: Any) -> bool:
    return bool((index if hasattr(index, "dtype") else np.asarray(index)).dtype == bool)


def _sizes(arguments: tuple[Any, ...]) -> Shape:
    """The sizes or axes that a method was given, either one by one or as one sequence."""
    is_sequence = len(arguments) == 1 and isinstance(
        arguments[0], list | tuple | range | np.ndarray
    )
    return tuple(arguments[0]) if is_sequence else arguments


def with_vectors(matmul: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """A product of matrices that also takes vectors, as NumPy's @ does."""
    product = matmul(x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y)
    *batch, rows, columns = product.shape
    return product.reshape(*batch, *[rows][: x.ndim - 1], *[columns][: y.ndim - 1])
