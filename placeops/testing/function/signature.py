"""Infers what an op would declare: which arguments are results, and what is differentiated.

It finds that by running the reference and the function on the example.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from placeops.registry import (
    Array,
    DType,
    InvalidArgumentError,
    as_dtype,
    is_complex,
    is_float8,
    is_inexact,
    listed,
    reason_of,
    require,
)

from ..cases.derived import seeded
from ..samples import Sample, widen
from ..trials.memory import same_bits
from .callee import Callee
from .example import Example, download
from .sample import COTANGENT, GRAD

_UNLIKELY_SEED = 2_718_281


class Probe(NamedTuple):
    """What a side gave on the example."""

    dtypes: dict[str, DType | type]
    """The dtype of each value that it returns, or the type of a Python number."""
    tracked: set[str]
    is_interpreted: bool
    """Whether Triton's interpreter has run a kernel."""

    @property
    def arrays(self) -> int:
        return sum(each is not int for each in self.dtypes.values())


def probe(example: Example, side: Callee, sample: Sample) -> Probe | None:
    """None if its forward pass raises: the example's case will then say so."""
    given = {name: example.upload(name, x) for name, x in sample.inputs.items()}
    try:
        results, _, tracked = example.call(side, given, sample.attrs, backward=False)
    except (Exception, SystemExit):
        return None
    dtypes = {k: as_dtype(x.dtype) if hasattr(x, "dtype") else type(x) for k, x in results.items()}
    interpreter = sys.modules.get("triton.runtime.interpreter")
    last_program = getattr(getattr(interpreter, "interpreter_builder", None), "grid_idx", None)
    return Probe(dtypes, tracked, last_program is not None)


def infer_signature(
    example: Example,
    label: str,
    wrt: Sequence[int | str] | None,
    writes: Sequence[int | str],
    probe_function: Callable[[], Probe | None],
    is_skipped: Callable[[str], bool],
) -> Iterator[str]:
    """Completes the example, and yields a line for each thing that will not be checked."""
    for each in writes:
        if isinstance(each, str) and each.endswith(COTANGENT):
            example.writes.append(each)
        else:
            example.writes += example.arrays_in(each, "writes", list(example.libraries))
    _bind_reference(example, label)
    _find_written(example, probe_function)
    if stale := [name for name in example.written if name in example.buffers and is_skipped(name)]:
        example.written = [name for name in example.written if name not in stale]
        yield f"{listed(stale)}: named in skip="
    if scratch := [x for x in example.writes if x not in (*example.written, *example.state)]:
        yield f"what it leaves in {listed(scratch)}, which the reference neither writes nor returns"
    example.wrt, optional = _chosen(example, wrt)
    found = probe_function()
    if optional and example.wrt == optional and not (found and found.tracked):
        example.wrt, found = [], None
        yield "the parameters' gradients, which autograd does not track"
        found = probe_function()
    exact = example.run(example.reference, example.sample.widened())
    if found and (names := exact.tracked - found.tracked):
        # Such as a statistic. The main output, which is the first of the largest, is never excused.
        tracked = (name for name in exact.results if name in exact.tracked)
        if max(tracked, key=lambda name: exact.results[name].size) in found.tracked:
            example.untracked = names
            yield f"gradients through {listed(sorted(names))}, which autograd does not track"
    _choose_dtypes(example, exact.results, found)
    yield from _not_varied(example)
    reasons = {
        "named in skip=": is_skipped("threads"),
        "a module holds one set of tensors at a time": example.state,
        "it seeds a generator that all threads share": _uses_a_global_generator(example),
        "Triton's interpreter runs one kernel at a time": found and found.is_interpreted,
    }
    for reason in [each for each, holds in reasons.items() if holds][:1]:
        example.is_raced = False
        yield f"threads (two calls at once): {reason}"
    zeros = {name: np.zeros_like(example.sample.inputs[name]) for name in example.blank}
    example.sample = replace(example.sample, inputs={**example.sample.inputs, **zeros})


def _not_varied(example: Example) -> Iterator[str]:
    if unshared := [name for name in example.state if name in example.constants]:
        yield f"other values of {listed(unshared)}: the two sides do not have the same tensors"
    for side in (each for each in (example.function, example.reference) if each.is_module):
        if pairs := [f"{x} as {y}" for x, y in side.state.items() if example.state[x] != y]:
            yield f"any other pairing of the tensors than {listed(pairs)}"
    defaults = (
        each.unset(by_keyword=example.by_keyword) for each in (example.function, example.reference)
    )
    if shared := sorted(set.intersection(*defaults)):
        yield f"other values of {listed(shared)}, which the example leaves out"


def _uses_a_global_generator(example: Example) -> bool:
    torch = sys.modules.get("torch")
    saved = np.random.get_state(), torch and torch.get_rng_state()

    def draws_after(call: Callable[[], object]) -> tuple[float, float]:
        np.random.seed(_UNLIKELY_SEED)
        if torch:
            torch.default_generator.manual_seed(_UNLIKELY_SEED)
        call()
        return np.random.random(), torch.rand((), device="cpu").item() if torch else 0

    try:
        return draws_after(lambda: None) != draws_after(lambda: replace(example.sample).exact())
    finally:
        np.random.set_state(saved[0])
        if torch:
            torch.set_rng_state(saved[1])


def _reference_on(
    example: Example, inputs: dict[str, Array]
) -> tuple[dict[str, Array], list[Array]]:
    """The reference's inputs after a call in float64, and what it returned."""
    given = {name: example.upload(name, widen(x)) for name, x in inputs.items()}
    with example.library.with_64_bits(), np.errstate(all="ignore"):
        returned = example.returns(example.reference, given, example.scalars)
    after = {name: download(name, x) for name, x in given.items()}
    return after, [download(name, x) for name, x in returned.items()]


def _argument_choices(example: Example) -> list[list[str]]:
    """What the reference may take, the likeliest first. It may lack the outputs and the sizes."""
    reference, names = example.reference, list(example.tree)
    if not (example.writes or example.function.is_c):
        return [names]
    sizes = {n for x in example.sample.inputs.values() for n in (*x.shape, x.size)}
    inward = [name for name in names if name not in example.writes]
    sizeless = [name for name in names if example.scalars.get(name, math.nan) not in sizes]
    neither = [name for name in inward if name in sizeless]
    if reference.parameters is None:
        return [names, inward, neither]
    by_name, required = (
        [x.name for x in reference.parameters if x.name in names],
        reference.required,
    )
    # By their count, or an output might be taken for an optional `axis`.
    counts = len(required), len(required) - len(example.state)
    counted = [each for each in (names, neither, sizeless, inward) if len(each) in counts]
    return [by_name] * (set(required) <= set(by_name)) + [
        *counted,
        neither,
        inward[: len(required)],
    ]


def _bind_reference(example: Example, label: str) -> None:
    reference, inputs = example.reference, dict(example.sample.inputs)
    choices = [each for each in _argument_choices(example) if each] or [[]]
    errors: list[Exception] = []
    for reference.takes in choices:
        try:
            _reference_on(example, inputs)
        except InvalidArgumentError:  # which says all
            raise
        except Exception as error:
            errors.append(error)
        else:
            return
    problem, reference.takes = f"the reference fails on {label}", choices[0]
    try:
        example.run(reference, example.sample)
    except Exception as plain:  # so float64 is not the cause
        raise InvalidArgumentError(f"{problem}: {reason_of(plain)}") from plain
    raise InvalidArgumentError(
        f"{problem} in float64: {reason_of(errors[0])}\n"
        "Its floating-point arrays are widened, so pass any weights as arguments too."
    ) from errors[0]


def _find_written(example: Example, probe_function: Callable[[], Probe | None]) -> None:
    """Sorts the arguments that may be written to into results and scratch."""
    inputs = dict(example.sample.inputs)
    named = [name for name in example.writes if name in inputs]
    after, returned = _reference_on(example, inputs)
    changed = [name for name, x in inputs.items() if not same_bits(after[name], widen(x))]
    # As batch_norm's statistics are. A module's counters are no result.
    updated = [name for name in changed if name in example.buffers - example.constants]
    example.writes += updated
    stray = [name for name in changed if name not in (*example.writes, *example.state)]
    require(
        not stray or any(x.ndim or is_inexact(x.dtype) for x in returned),
        f"the reference writes to {listed(stray)}, and returns no result.\n"
        "Name the arguments that are written to in writes=.",
    )
    example.written = [name for name in updated if name in example.floats]
    if not named:
        return
    # Two calls with other values in an argument show whether it is written, and whether it is read.
    # They are no constants, which a softmax would not tell apart.
    fills = {}
    for name in named:
        x, rng = inputs[name], seeded(0, name)
        values = np.asarray(rng.integers(7, size=x.shape))
        one, two = (np.asarray(each).astype(x.dtype) for each in (values, values**2 + 1))
        with contextlib.suppress(Exception):  # it reads them, and refuses these
            fills[name] = [_reference_on(example, inputs | {name: each}) for each in (one, two)]
            changed += [name] * (not same_bits(fills[name][0][0][name], widen(one)))
    example.written += [name for name in named if name in changed]
    # What the reference returns beyond the function stands for the arguments that it left alone.
    theirs, ours = probe(example, example.reference, example.sample.widened()), probe_function()
    returns = theirs.arrays - len(example.written) if theirs else 0
    surplus = returns - (ours.arrays - len(example.written) if ours else 0)
    example.returned_instead = [name for name in named if name not in changed][: max(surplus, 0)]
    example.drops_status = returns <= len(example.returned_instead)
    example.written += example.returned_instead
    for name, ((left, first), (right, second)) in fills.items():
        if name in changed:
            first, second = ([each[x] for x in changed] for each in (left, right))
        if all(map(same_bits, first, second)):
            example.constants.add(name)
    example.blank = example.constants.intersection(named, example.written)


def _chosen(example: Example, wrt: Sequence[int | str] | None) -> tuple[list[str], list[str]]:
    """The inputs to differentiate, and those of them that nobody asked for."""
    if wrt is not None:
        found = (leaf for each in wrt for leaf in example.arrays_in(each, "wrt", example.floats))
        return list(dict.fromkeys(found)), []
    floats = (name for name in example.floats if name not in example.constants)
    marked = [name for name in floats if getattr(example.leaves[name], "requires_grad", False)]
    parameters = [name for name in marked if name in example.state]
    if parameters and not sys.modules["torch"].is_grad_enabled():
        return [name for name in marked if name not in parameters], []
    return marked, parameters


def _choose_dtypes(example: Example, exact: dict[str, Array], found: Probe | None) -> None:
    """A result has the dtype that the reference gives, or a narrower one that an input has."""
    inputs = example.sample.inputs
    own = probe(example, example.reference, example.sample)
    given = {inputs[name].dtype for name in inputs}
    # From float8 or integers alone, a reference cannot tell which float is meant.
    is_open = own is None or is_float8(example.dtype) or not example.floats
    dtypes: dict[str, Any] = {name + GRAD: inputs[name].dtype for name in example.wrt}
    for name, x in exact.items():
        wanted = own.dtypes.get(name, x.dtype) if own else x.dtype
        actual = found.dtypes.get(name, wanted) if found else wanted
        is_number = isinstance(actual, type) or isinstance(wanted, type)
        actual, wanted = map(as_dtype, (actual, wanted))
        is_alike = len({(is_complex(y), is_inexact(y)) for y in (actual, x.dtype)}) == 1
        is_narrower = actual in given and (len(given) == 1 or actual.itemsize < wanted.itemsize)
        is_free = is_open or is_number or name in example.written or not is_inexact(actual)
        dtypes.setdefault(name, actual if is_alike and (is_free or is_narrower) else wanted)
    example.result_dtypes = dtypes
