"""Gives a call more axes: every rank up to 8, and every way to broadcast two leading ones."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from placeops.registry import AxesAttr, AxisAttr, Shape

from ..samples import Sample
from .lengths import resampled
from .resize import is_accepted

RankRaiser: TypeAlias = Callable[[Sample, np.random.Generator], Sample]
RANKS = range(5, 9)
_MAX_GUESSES, _MAX_PATTERNS = 16, 8


def _with_axes(
    sample: Sample, rng: np.random.Generator, *, new: Mapping[str, Shape], last: bool, every: int
) -> Sample:
    """The call with `new` axes first or `last`. An AxesAttr gains each `every`th of them."""
    attrs: dict[str, Any] = dict(sample.canonical().attrs)
    for attr in sample.op.attrs:
        value = attrs[attr.name]
        if isinstance(attr, AxisAttr | AxesAttr) and attr.of in new and value is not None:
            count, rank = len(new[attr.of]), sample.inputs[attr.of].ndim
            shift, start = (0, rank) if last else (count, 0)
            if isinstance(attr, AxisAttr):
                attrs[attr.name] = value + shift
            else:
                added = range(start, start + count)[::-every] if every else ()
                attrs[attr.name] = (*(axis + shift for axis in value), *added)
    inputs = {
        name: resampled(x, x.shape + new[name] if last else new[name] + x.shape, rng)
        if name in new
        else x
        for name, x in sample.inputs.items()
    }
    return Sample(sample.op, inputs, attrs)


def _works(sample: Sample, how: RankRaiser) -> bool:
    return is_accepted(how(sample, np.random.default_rng(0)))


def higher_ranks(sample: Sample) -> Iterator[tuple[str, RankRaiser]]:
    """The named ways to add axes to a call that its reference accepts."""
    subsets = (itertools.combinations(sample.inputs, n) for n in range(len(sample.inputs), 0, -1))
    groups = itertools.islice(itertools.chain.from_iterable(subsets), _MAX_GUESSES)
    has_list = any(isinstance(attr, AxesAttr) for attr in sample.op.attrs)
    for names, last, every in itertools.product(
        groups, (False, True), (2, 1, 0) if has_list else (0,)
    ):
        add = functools.partial(_with_axes, last=last, every=every)
        if _works(sample, functools.partial(add, new=dict.fromkeys(names, (3, 5)))):
            ways = _shapes(sample, names, lambda new: functools.partial(add, new=new))  # noqa: B023
            yield from ways
            return


def _shapes(
    sample: Sample, names: tuple[str, ...], adding: Callable[[Mapping[str, Shape]], RankRaiser]
) -> Iterator[tuple[str, RankRaiser]]:
    # Each input has an axis in full or as 1, and some input has it in full.
    choices = [x for x in itertools.product((3, 1), repeat=len(names[:3])) if 3 in x]
    patterns = list(itertools.product(choices, repeat=2))[1:]
    # NumPy broadcasts by accident, but an InferShape that does so in both directions means it.
    mutual = {name: (1, 3) if k else (3, 1) for k, name in enumerate(names)}
    broadcasts = len(names) > 1 and _works(sample, adding(mutual))
    for axes in patterns[:: len(patterns) // (_MAX_PATTERNS + 1) + 1]:
        new = {name: tuple(axis[k % len(axis)] for axis in axes) for k, name in enumerate(names)}
        if broadcasts and _works(sample, adding(new)):
            yield "batch=" + ",".join(f"{a}x{b}" for a, b in new.values()), adding(new)
    rank = max(sample.inputs[name].ndim for name in names)
    for target in (each for each in RANKS if each > rank):
        # Neighbouring axes broadcast differently, so that a kernel cannot merge them.
        new = {
            name: tuple(
                1 if broadcasts and (axis + k) % 3 == 2 else 2 + axis % 2
                for axis in range(target - rank)
            )
            for k, name in enumerate(names)
        }
        if _works(sample, adding(new)):
            yield f"rank={target}", adding(new)
