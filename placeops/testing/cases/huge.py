"""Calls with over 2^31 elements, where a 32-bit index wraps around.

No reference could hold one in float64. So the inputs repeat along one axis, with an odd period that
no wrapped index can keep in step with, and each period of an output is held to the one exact block.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from placeops.registry import (
    Array,
    OpDef,
    OutOfMemoryError,
    Shape,
    check_call,
    reason_of,
    require_host_memory,
    run_op,
    to_numpy,
)
from placeops.registry.internal import parse_place, select

from ..compare import Expectation
from ..oracle.inherited import Declared, tolerance_of
from ..samples import Sample, build_sample, random_gradient_sample
from ..trials.fault import Fault
from .derived import Skipped, smooth_resizer
from .lengths import GRID
from .resize import Link, Resizer

HUGE_ELEMENTS = 2**31
PREFIX = "huge:"


def huge_cases(op: OpDef, dtype: str) -> list[str]:
    """The huge cases' names: one for each axis along which the op treats every part alike."""
    found = smooth_resizer(op, dtype)
    links = found[1].links if found else ()
    return [f"{PREFIX}{link}" for link in links if _Periodic.of(op, dtype, str(link), 0, 5)]


def _tiled(values: Array, shape: Shape) -> Array:
    """Tiles values to a shape in one allocation, which np.tile does not promise."""
    pairs = [(new // old, old) for old, new in zip(values.shape, shape, strict=True)]
    spaced = values.reshape([n for _, old in pairs for n in (1, old)])
    return np.broadcast_to(spaced, [n for pair in pairs for n in pair]).copy().reshape(shape)


@dataclass
class _Periodic:
    resizer: Resizer
    link: Link
    period: int
    block: Sample
    outputs: list[str]
    """The outputs that repeat with the inputs, as a sum over the axis does not."""

    @classmethod
    def of(cls, op: OpDef, dtype: str, axis: str, seed: int, period: int) -> "_Periodic | None":
        found, rng = smooth_resizer(op, dtype), np.random.default_rng(seed)
        assert found is not None
        case, resizer = found
        link = next(each for each in resizer.links if str(each) == axis)
        base, period = build_sample(op.forward or op, case, dtype, seed), period * link.step
        try:
            block = resizer.redrawn(base, resizer.small | {link: period}, rng).canonical()
            block = random_gradient_sample(block, rng) if op.forward else block
            self = cls(resizer, link, period, block, [])
            once, thrice = block.exact(), self.repeated(3).exact()
        except Exception:  # the reference does not take these sizes
            return None
        self.outputs = [
            name
            for name, x in once.items()
            if x is not None
            and np.allclose(_tiled(x, thrice[name].shape), thrice[name], 1e-9, 1e-12)
        ]
        return self if self.outputs and self.shapes(3) != self.shapes(1) else None

    def _lengths(self, times: int) -> dict[Link, int]:
        return self.resizer.small | {self.link: times * self.period}

    def shapes(self, times: int) -> dict[str, Shape]:
        """The shapes of the forward call's tensors and their gradients, for this many periods."""
        call = self.resizer.call(self._lengths(times))
        if call is None:
            raise Skipped(f"{self.block.op.name} does not take so many elements")
        pairs = zip(
            call.op.input_names + call.op.output_names, call.inputs + call.outputs, strict=True
        )
        return {name + suffix: x.shape for name, x in pairs if x for suffix in ("_grad", "")}

    def repeated(self, times: int, tile: Callable[[Array, Shape], Array] = _tiled) -> Sample:
        shapes, call = self.shapes(times), self.resizer.call(self._lengths(times))
        assert call is not None
        inputs = {name: tile(x, shapes[name]) for name, x in self.block.inputs.items()}
        for name, x in self.block.inputs.items():
            near, far = (self.resizer.domain(name, self._lengths(n)) for n in (1, times))
            if near != far and far.stop <= np.iinfo(x.dtype).max:  # to the last period
                inputs[name] = inputs[name] + (far.stop - near.stop)
        return replace(self.block, inputs=inputs, attrs=call.attrs, origin=None)


def run_huge(op: OpDef, dtype: str, case: str, seed: int, place: str, variant: str) -> float | None:
    """The worst error over its limit, or None if the kernel does not support the call."""
    periodic = _Periodic.of(op, dtype, case.removeprefix(PREFIX), seed, GRID)
    if periodic is None:
        raise Skipped(f"{op.name} does not repeat along that axis")
    one, two = periodic.shapes(1), periodic.shapes(2)
    per_period = max(math.prod(one[name]) for name in one if one[name] != two[name])
    times = HUGE_ELEMENTS // per_period + 2
    outline = periodic.repeated(times, lambda x, shape: np.broadcast_to(x.flat[0], shape))
    call, device = (
        check_call(outline.op, (), {**outline.inputs, **outline.attrs})[0],
        parse_place(place).device,
    )
    if select(call, device, variant).kernel is None:
        return None
    try:
        require_host_memory(
            sum(x.size * x.dtype.itemsize for x in (*call.inputs, *call.outputs) if x)
        )
        sample = periodic.repeated(times)
        result = run_op(
            sample.op,
            **sample.inputs,
            **sample.attrs,
            place=place,
            variant=variant,
            outputs=periodic.outputs,
        )
        del sample
        outputs = {name: to_numpy(call.op.unpack(result)[name]) for name in periodic.outputs}
    except (MemoryError, OutOfMemoryError) as error:
        raise Skipped(f"not enough memory for {HUGE_ELEMENTS:,} elements of {dtype}") from error
    except Exception as error:
        raise Fault("exception", reason_of(error)) from error
    tolerance = tolerance_of(call, parse_place(place), variant)
    return _worst_ratio(Expectation(periodic.block), outputs, tolerance)


def _worst_ratio(
    expectation: Expectation, outputs: Mapping[str, Array], tolerance: Declared
) -> float:
    worst = 0.0
    for name, whole in outputs.items():
        shape, last = expectation.exact[name].shape, None
        for corner in np.ndindex(*(n // size for n, size in zip(whole.shape, shape, strict=True))):
            start = [k * size for k, size in zip(corner, shape, strict=True)]
            part = whole[(*(slice(k, k + size) for k, size in zip(start, shape, strict=True)), ...)]
            if (bits := part.tobytes()) != last:
                last = bits
                (found,) = expectation.deviations({name: part}, tolerance)
                if found.ratio > 1:
                    index = tuple(np.add(found.index, start).tolist())
                    found = replace(found, index=index, ratios=None)
                    raise Fault("values", str(found), found)
                worst = max(worst, found.ratio)
    return worst
