"""The cases that are derived from an op's own: other sizes, higher ranks and hard values."""

import functools
import itertools
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from placeops.registry import Array, Attr, AxisAttr, Case, OpDef, listed, reason_of
from placeops.registry.internal import cached_property, plan_cache

from ..oracle.ambiguity import SPECIAL
from ..oracle.limits import finite_or
from ..oracle.oracle import DERIVED, LONG, SMOOTH, Oracle
from ..samples import Sample, build_sample, cases_for, random_gradient_sample, widen
from .lengths import GRID, MANY_ELEMENTS, MAX_ELEMENTS, repeated
from .ranks import RankRaiser, higher_ranks
from .resize import Resizer
from .sizes import Cases, Sized, every_size, lengths_within, one_long_axis, stretched
from .values import CANCELLED, Variation, hard_values

_LARGE = 40_000
_ALWAYS_AFFORDABLE = 2048
_FEW = 4
"""A norm over fewer elements has next to no gradient, and over one it has no result."""


class Skipped(Exception):  # noqa: N818 - not a fault of the kernel's
    """The reference cannot do a derived case."""


def seeded(seed: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode())])


def has_finite(results: Mapping[str, Array]) -> bool:
    return any(x is not None and np.isfinite(x).any() for x in results.values())


@dataclass(frozen=True)
class Source:
    """The forward call that cases are derived from."""

    resizer: Resizer
    sample: Sample
    usual: Mapping[str, float]
    """The typical error scale of each result. See `Limits`."""
    is_backward: bool = False
    """Whether the cases are for its grad op."""
    is_hard: bool = False
    """Whether its values are repeated, not drawn anew."""

    def resized(
        self, sized: Sized, rng: np.random.Generator, raise_rank: RankRaiser | None = None
    ) -> Oracle:
        resizer, lengths = self.resizer, sized.lengths
        # New values may leave the op's domain, as for a positive-definite matrix.
        for repeating in (self.is_hard, True):
            try:
                if repeating:
                    sample = resizer.resized(self.sample, lengths, repeated)
                else:
                    sample = resizer.redrawn(self.sample, lengths, rng)
                sample = (raise_rank(sample, rng) if raise_rank else sample).canonical()
                oracle = Oracle(sample, LONG if sized.stretched else DERIVED)
                is_kept = sample.op.builtin and not self.is_backward  # and so worked out once
                exact = oracle.expectation.exact if is_kept else sample.exact()
                problem = "gives NaN for it" if self._has_lost_values(exact) else ""
            except Exception as error:
                problem = f"refuses it: {reason_of(error)}"
            if not problem:
                oracle.usual = self._usual_at(sized, exact)
                return self._finished(oracle, rng, exact)
        raise Skipped(f"the reference of {self.sample.op.name} {problem}")

    def varied(self, base: Oracle, variation: Variation, rng: np.random.Generator) -> Oracle:
        try:
            inputs = {**base.sample.inputs, **variation.inputs}
            exact = (sample := replace(base.sample, inputs=inputs).canonical()).exact()
        except Exception as error:
            name = self.sample.op.name
            raise Skipped(f"the reference of {name} refuses it: {reason_of(error)}") from error
        if variation.kind != SPECIAL and not has_finite(exact):
            raise Skipped(f"the reference of {self.sample.op.name} gives no finite result")
        usual, own = dict(base.usual), tuple(variation.inputs)
        for name in usual:
            # A weight's gradient multiplies the input by a gradient that has grown with it.
            is_squared = (
                variation.gain > 1 and sample.is_gradient(name) and not name.startswith(own)
            )
            usual[name] *= variation.gain ** (1 + is_squared)
        return self._finished(Oracle(sample, variation.kind, usual), rng, exact)

    def _usual_at(self, sized: Sized, exact: Mapping[str, Array]) -> dict[str, float]:
        if not self.usual:
            return {}
        # The results of a softmax, and the gradient of a mean, shrink as their input grows.
        share = min(1, self.resizer.elements({}) / max(self.resizer.elements(sized.lengths), 1))
        usual = {name: size * share for name, size in self.usual.items()}
        if any(length < min(_FEW, x.size) for x, length in sized.lengths.items()):
            for name in usual:
                if self.is_backward or self.sample.is_gradient(name):
                    peak = np.abs(finite_or(widen(exact.get(name, np.zeros(()))), 0)).max(initial=0)
                    usual[name] = max(usual[name] * CANCELLED, float(peak))
                elif not sized.stretched:
                    usual[name] *= CANCELLED
        return usual

    def _finished(
        self, oracle: Oracle, rng: np.random.Generator, exact: Mapping[str, Array]
    ) -> Oracle:
        if not self.is_backward:
            return oracle
        return Oracle(random_gradient_sample(oracle.sample, rng, exact), oracle.kind, oracle.usual)

    def _has_lost_values(self, exact: Mapping[str, Array]) -> bool:
        def has_nan(outputs: Mapping[str, Array]) -> bool:
            return any(x is not None and np.isnan(x).any() for x in outputs.values())

        return not self.is_hard and has_nan(exact) and not has_nan(self.sample.exact())


@dataclass(frozen=True)
class Derived:
    """One of an op's cases with other sizes, or with the hard values of this name."""

    base: Case
    resizer: Resizer
    sized: Sized
    raise_rank: RankRaiser | None = None
    variation: str = ""

    @cached_property
    def is_large(self) -> bool:
        return self.resizer.elements(self.sized.lengths) > _LARGE

    def oracle(self, op: OpDef, dtype: str, name: str, seed: int) -> Oracle:
        rng, (lengths, long) = seeded(seed, name), self.sized
        sample = build_sample(op.forward or op, self.base, dtype, seed)
        usual = {} if op.builtin else _usual(op, self.base, dtype, seed, plan_cache.generation)
        source = Source(self.resizer, sample, usual, bool(op.forward), self.base.kind == "hard")
        if self.variation:
            if variation := dict(hard_values(sample, sample.inputs, rng)).get(self.variation):
                with np.errstate(all="ignore"):
                    return source.varied(Oracle(sample, DERIVED, usual), variation, rng)
            raise Skipped(f"{dtype} cannot hold those values")
        is_short = len(long) == 1 and lengths[long[0]] <= _ALWAYS_AFFORDABLE
        if not (is_short or self.sized.is_affordable(self.resizer)):
            raise Skipped(f"the reference of {sample.op.name} would take too long")
        return source.resized(self.sized, rng, self.raise_rank)


@functools.lru_cache(maxsize=64)
def _usual(op: OpDef, case: Case, dtype: str, seed: int, generation: int) -> dict[str, float]:
    return Oracle(build_sample(op, case, dtype, seed), case.kind).typical_scales()


def derived_cases(op: OpDef, dtype: str) -> dict[str, Derived]:
    """An op's derived cases by name, such as rows+x.1=1031 and rows:offset-x.

    A grad op gets those of the cases that it inherits.
    """
    forward = op.forward or op
    cases = [x for x in cases_for(op, dtype) if x in forward.cases]
    return _derived_cases(forward, tuple(cases), plan_cache.generation)


def smooth_resizer(op: OpDef, dtype: str) -> tuple[Case, Resizer] | None:
    """The first smooth case that has a size to change."""
    smooth = (x for x in derived_cases(op, dtype).values() if x.base.kind != "hard")
    return next(((each.base, each.resizer) for each in smooth), None)


def gaps(op: OpDef, dtype: str) -> Iterator[str]:
    """What the derived cases of an op's first smooth case could not reach."""
    forward = op.forward or op
    smooth = (x for x in cases_for(forward, dtype) if x.kind in SMOOTH)
    case = next(smooth, None)
    if resizer := case and _resizer(forward, case, plan_cache.generation):
        if resizer.fixed:
            axes = listed(resizer.fixed)
            yield f"other sizes of {axes} in {forward.name}: its reference took none"
        for name in resizer.unknown:
            yield f"large values of {name} in {forward.name}: declare the input's domain"


@functools.lru_cache(maxsize=512)
def _derived_cases(op: OpDef, cases: tuple[Case, ...], generation: int) -> dict[str, Derived]:
    resizers = {x: _resizer(op, x, generation) for x in cases if x.kind not in ("empty", "invalid")}
    usable = {case: each for case, each in resizers.items() if each and each.links}
    forms = {_code_path(x): case for case, x in reversed(usable.items()) if case.kind != "hard"}
    smooth = [case for case in usable if case in forms.values()]
    found: dict[str, Derived] = {}
    for case, resizer in usable.items():
        if case.kind == "hard":
            made = one_long_axis(resizer)
        elif case in smooth[:1]:
            made = every_size(resizer)
        elif case in smooth:
            earlier = [usable[x] for x in smooth[: smooth.index(case)]]
            share = MANY_ELEMENTS * 3 // 2 // (len(smooth) - 1)
            made = itertools.chain(lengths_within(resizer, share), _batches(resizer, earlier))
        else:
            continue
        for name, sized in made:
            if resizer.elements(sized.lengths) <= MAX_ELEMENTS:
                found[f"{case.name}+{name}"] = Derived(case, resizer, sized)
        if case in smooth[:1]:
            found.update(_ranks_and_values(case, resizer))
    return found


def _batches(resizer: Resizer, earlier: list[Resizer]) -> Cases:
    """Stretches past a grid's limit the leading axes that the first case lacks, once a rank."""

    def rank(each: Resizer) -> int:
        return max((x.ndim for x in each.sample.inputs.values()), default=0)

    inputs = resizer.sample.inputs
    for link in resizer.links if rank(resizer) > max(map(rank, earlier)) else ():
        name, axis = link.dims[0]
        if name in inputs and inputs[name].ndim - (axis or 0) > rank(earlier[0]):
            yield from stretched(resizer, link, GRID)


def _ranks_and_values(case: Case, resizer: Resizer) -> Iterator[tuple[str, Derived]]:
    sample, small = resizer.sample, Sized(resizer.small)
    for name, raise_rank in higher_ranks(resizer.resized(sample, small.lengths, repeated)):
        yield f"{case.name}+{name}", Derived(case, resizer, small, raise_rank)
    for name, _ in () if sample.op.builtin else hard_values(sample, sample.inputs, seeded(0, "")):
        yield f"{case.name}:{name}", Derived(case, resizer, Sized({}), variation=name)


@functools.lru_cache(maxsize=2048)
def _resizer(op: OpDef, case: Case, generation: int) -> Resizer | None:
    dtypes = [x for x in op.dtypes if x in (case.dtypes or op.dtypes)]
    try:
        return Resizer(
            build_sample(op, case, "float32" if "float32" in dtypes else dtypes[0]).canonical()
        )
    except Exception:  # the case itself then fails, and says why
        return None


def _code_path(resizer: Resizer) -> str:
    """A key for the code path that a call may take: its attributes, and whether it broadcasts."""
    sample, sized = resizer.sample, {link.dims[0][0] for link in resizer.links}
    shapes = [x.shape for x in sample.inputs.values()]

    def path(attr: Attr) -> object:
        value = sample.attrs[attr.name]
        if isinstance(attr, AxisAttr) and value is not None and attr.of in sample.inputs:
            return value == 0, value == sample.inputs[attr.of].ndim - 1
        return None if type(value) is float or attr.name in sized else value

    is_broadcast = len(shapes) > 1 and any(1 in x or not x for x in shapes)
    return repr(([*map(path, sample.op.attrs)], is_broadcast, len({*map(len, shapes)})))
