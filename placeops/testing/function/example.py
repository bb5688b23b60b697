"""One example call taken apart. It stands in for the declaration of an op."""

import contextlib
import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from placeops.libraries import Library, Named, library_of
from placeops.registry import (
    Array,
    DType,
    Input,
    InvalidArgumentError,
    OpDef,
    Shape,
    TensorMeta,
    as_dtype,
    float_info,
    is_inexact,
    is_integral,
    listed,
    require,
    rounded,
)
from placeops.registry.internal import brief

from ..cases.derived import seeded
from ..samples import Sample, widen
from ..trials.strides import CONTIGUOUS, MISALIGNED, strides_for
from .callee import C_SCALAR, Callee, leaves, replaced
from .sample import COTANGENT, GRAD, FunctionSample, Outcome


def download(name: str, value: Any) -> Array:
    """A copy on the host."""
    if library := library_of(value):
        array = library.to_numpy(value)
    elif isinstance(value, np.generic | int | float | complex):
        array = np.asarray(value)
    else:
        raise InvalidArgumentError(f"{name} must be an array or a number, got {brief(value)}.")
    require(
        array.dtype == bool or is_integral(array.dtype) or is_inexact(array.dtype),
        f"{name} has dtype {array.dtype}, which cannot be checked.",
    )
    return array


def _axis_order(library: Library, array: Array) -> Shape:
    """The axes from the outermost in memory to the innermost, so that channels-last is kept.

    It is empty for row-major order.
    """
    strides = library.strides_of(array)
    steps = [step for step, size in zip(strides, array.shape, strict=True) if size > 1]
    if 0 in steps or steps == sorted(steps, reverse=True):
        return ()
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(strides[axis])))


class Example:
    """`signature.py` fills in what only running the two sides can tell."""

    def __init__(self, function: Any, reference: Any, given: Any, seed: int) -> None:
        require(
            isinstance(given, tuple | list | dict),
            f"an example is a tuple of arguments or a dict of keywords, got {type(given).__name__}."
            "\nWrite examples=[(x,)] or examples=[(x, w)].",
        )
        self.function, self.reference = sides = Callee(function), Callee(reference)
        self.by_keyword, self.seed = isinstance(given, dict), seed
        named = filter(None, (each.positional_names(len(given)) for each in sides))
        names = list(given) if self.by_keyword else next(named, None)
        names = names or [f"args[{position}]" for position in range(len(given))]
        self.tree = given if self.by_keyword else dict(zip(names, given, strict=True))
        self.function.takes = self.reference.takes = names
        self.leaves = dict(leaf for each in self.tree.items() for leaf in leaves(*each))
        scalars = {k: x.value if isinstance(x, C_SCALAR) else x for k, x in self.leaves.items()}
        self.scalars = {k: x for k, x in scalars.items() if isinstance(x, int | float | np.number)}

        tensors = self.reference.tensors() or self.function.tensors()
        own_names = {name: f"self.{name}" if name in self.leaves else name for name in tensors}
        self.state = {own_names[name]: name for name in tensors}
        """The inputs that are a module's tensors, and its names for them."""
        self.leaves |= {own_names[name]: x for name, x in tensors.items()}
        for side in sides:
            side.take_state(tensors, own_names)
        self.constants = set() if all(side.state for side in sides) else set(self.state)
        """The inputs that keep their values, since one side has its own or none reads them."""
        self.buffers = {k for k in self.state if type(self.leaves[k]).__name__ != "Parameter"}

        self.libraries = {k: found for k, x in self.leaves.items() if (found := library_of(x))}
        require(self.libraries, "an example must hold a NumPy, CuPy, torch or JAX array.")
        arrays = {name: download(name, self.leaves[name]) for name in self.libraries}
        self.orders = {
            name: _axis_order(x, self.leaves[name]) for name, x in self.libraries.items()
        }
        self.floats = [name for name, x in arrays.items() if is_inexact(x.dtype)]
        self.library = self.libraries[(self.floats or list(arrays))[0]]
        dtypes = [arrays[name].dtype for name in self.floats]
        self.dtype: DType = max(
            dtypes,
            key=lambda x: float(float_info(x).eps),
            default=next(iter(arrays.values())).dtype,
        )
        """The floating-point input dtype with the least precision."""

        self.wrt: list[str] = []
        self.untracked: set[str] = set()
        """Outputs that get no cotangent, since the function does not differentiate them."""
        self.writes: list[str] = []
        """The inputs that the function may write to."""
        self.written: list[str] = []
        """Those of them that are results."""
        self.returned_instead: list[str] = []
        """Those of them that the reference returns, and does not write."""
        self.blank: set[str] = set()
        """Those of them whose earlier values do not matter."""
        self.drops_status = False
        """Whether an integer that the function returns is no result."""
        self.is_raced = True
        """Whether two threads may call the function at once."""
        self.result_dtypes: dict[str, DType] = {}

        op = OpDef(
            name=self.function.name,
            doc="",
            inputs=tuple(map(Input, arrays)),
            attrs=(),
            outputs=(),
            dtypes=(self.dtype.name,),
            key=next(iter(arrays)),
            infer_shape=NotImplemented,
            returns_view=True,
        )
        self.sample = FunctionSample(op, arrays, self.scalars, example=self)
        self._compiled: dict[str, Any] = {}

    def arrays_in(self, argument: int | str, option: str, among: Sequence[str]) -> list[str]:
        """The inputs, of those `among`, that an argument's position or name stands for."""
        name = dict(enumerate(self.tree)).get(argument, argument)  # type: ignore[arg-type]
        found = [leaf for leaf, _ in leaves(str(name), self.tree.get(name)) if leaf in among]
        require(
            found,
            f"{option} names {brief(argument)}, which is no such argument.\n"
            f"Give positions or names, of: {listed(among)}.",
        )
        return found

    def upload(
        self, name: str, values: Array, layout: str = CONTIGUOUS, host: bool = False
    ) -> Array:
        """A new array, with the example's order in memory and no guard bands."""
        library, order = self.libraries.get(name, self.library), self.orders.get(name, ())
        library = library.on_host() if host else library
        if not values.size or (layout == CONTIGUOUS and not order):
            return library.from_numpy(values)
        strides, span = strides_for(layout, values.shape, values.itemsize, order)
        offset = values.itemsize * (layout == MISALIGNED)
        gap = math.nan if is_inexact(values.dtype) else 0
        base = np.full(span // values.itemsize + 1, gap, values.dtype)
        np.ndarray(values.shape, values.dtype, base, offset, strides)[...] = values
        return library.strided_view(library.from_numpy(base), values.shape, offset, strides)

    def arguments(self, side: Callee, given: Named, scalars: Mapping[str, Any]) -> dict[str, Any]:
        """The example's arguments, with these arrays and scalars."""
        values = dict(given)
        for name, x in scalars.items():
            is_plain = side is self.reference and isinstance(self.leaves[name], C_SCALAR)
            is_kept = not is_plain and x == self.scalars[name]
            kind = type(self.scalars[name] if is_plain else self.leaves[name])
            values[name] = self.leaves[name] if is_kept else kind(x)
        return {name: replaced(name, each, values) for name, each in self.tree.items()}

    def returns(self, side: Callee, given: Named, scalars: Mapping[str, Any]) -> dict[str, Any]:
        """What a side returns, but for the arguments that it was to write to."""
        result = side(self.arguments(side, given, scalars), given, by_keyword=self.by_keyword)
        own = [given[name] for name in self.writes if name in given and name not in self.state]
        if side is self.reference:
            own = [given[x] for x in self.written if x not in self.returned_instead]
        found = leaves("result" if "out" in self.writes else "out", result)
        return {
            name: x
            for name, x in found
            if x is not None and not any(x is each for each in own)
            if not (self.drops_status and isinstance(x, int))
        }

    def _results(self, side: Callee, scalars: Mapping[str, Any], given: Named) -> Named:
        # Autograd lets no leaf be written to.
        tracked = {name: given[name] for name in self.writes if name in self.wrt}
        copies = {k: x.new_empty_strided(x.shape, x.stride()).copy_(x) for k, x in tracked.items()}
        given = {**given, **copies}
        returned = self.returns(side, given, scalars)
        written = {name: given[name] for name in self.written}
        if not self.returned_instead:
            return returned | written
        rest = list(returned.values())
        written |= {x: rest.pop(0) for x in self.returned_instead if side is self.reference}
        return written | {f"result[{position}]": x for position, x in enumerate(rest)}

    def call(
        self,
        side: Callee,
        given: Named,
        scalars: Mapping[str, Any],
        *,
        tracks: bool = True,
        backward: bool = True,
    ) -> Outcome:
        """Calls a side on the device's arrays: under autograd if it `tracks`, and then backward."""
        results = functools.partial(self._results, side, scalars)
        is_wide = any(as_dtype(given[x].dtype) in ("float64", "complex128") for x in self.floats)
        if is_wide and side is self.reference:
            results = self._compiled.setdefault(repr(scalars), self.library.compiled(results))
        precision = self.library.with_64_bits() if is_wide else contextlib.nullcontext()
        # Hard inputs make a sound function warn, and a test's filter would turn that into an error.
        quiet = np.errstate(all="ignore"), warnings.catch_warnings(action="ignore")
        with precision, self.library.with_any_shapes(), quiet[0], quiet[1]:
            if not (self.wrt and tracks):
                return Outcome(dict(results(given)), {}, set())
            outputs, pullback, tracked = self.library.vjp(
                lambda *primals: results({**given, **dict(zip(self.wrt, primals, strict=True))}),
                [given[name] for name in self.wrt],
            )
            outcome = Outcome(dict(outputs), {}, tracked)
            names = [name for name in outputs if backward and name in tracked - self.untracked]
            cotangents = {name: self._cotangent(name, given, outcome) for name in names}
            # If a shape is wrong, that is the fault to report.
            if backward and all(x.shape == outputs[name].shape for name, x in cotangents.items()):
                gradients = zip(self.wrt, pullback(cotangents), strict=True)
                outcome.results.update({name + GRAD: x for name, x in gradients})
            return outcome

    def _cotangent(self, name: str, given: Named, outcome: Outcome) -> Array:
        """The given one in its output's dtype; or one that is drawn, the same each time."""
        key, meta = name + COTANGENT, TensorMeta.of(outcome.results[name])
        if key in given and as_dtype(given[key].dtype) == meta.dtype:
            return given[key]
        if key in given:
            values = download(key, given[key])
        else:
            drawn = seeded(self.seed, key).standard_normal(meta.shape)
            values = rounded(drawn, self.result_dtypes.get(name, meta.dtype))
            outcome.cotangents[key] = values
        return self.library.from_numpy(rounded(widen(values), meta.dtype))

    def run(
        self, side: Callee, sample: Sample, *, tracks: bool = True, host: bool = False
    ) -> Outcome:
        """Calls a side on new copies of a sample's inputs. The results are on the host."""
        given = {name: self.upload(name, x, host=host) for name, x in sample.inputs.items()}
        outcome = self.call(side, given, sample.attrs, tracks=tracks)
        return outcome._replace(results={k: download(k, x) for k, x in outcome.results.items()})
