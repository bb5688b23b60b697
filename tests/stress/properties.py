"""The property: a call gives the right answer, or a PlaceopsError that names the cause."""

import functools
import re
import reprlib
import traceback
import warnings

import numpy as np

import placeops
from placeops import InvalidArgumentError, NotFoundError, OutOfMemoryError, PlaceopsError, run_op
from placeops.testing import assert_matches

from .cases import draw
from .forms import disguise


def rerun_line(number, place_name):
    return f"python -m tests.stress properties --place {place_name} --first {number} --cases 1"


_CAPTURED = 0.15
"""The share of the cases that also run as a captured function."""


def _describe(case, forms):
    inputs = [
        f"{name}={x.dtype}{list(x.shape)} {'+'.join(forms.get(name, ()))}".strip()
        if isinstance(x, np.ndarray)
        else f"{name}={reprlib.repr(x)}"
        for name, x in case.sample.inputs.items()
    ]
    attrs = [f"{name}={reprlib.repr(value)}" for name, value in case.sample.attrs.items()]
    call = f"{case.sample.op.name}({', '.join([*inputs, *attrs])}), variant {case.variant}"
    return f"{call}, {case.change} of {case.culprit}" if case.change else call


def _require_cause(case, error):
    op, message = case.sample.op, str(error)
    assert message.startswith(f"{op.name}: "), f"the error does not name the op: {message}"
    assert len(message.splitlines()) <= 5, f"the error is too long: {message}"
    if case.must_refuse:
        assert isinstance(error, InvalidArgumentError), f"the wrong kind of error: {error!r}"
        assert re.search(rf"\b{case.culprit}\b", message), f"{case.culprit} is not named: {message}"
    else:
        # After a change of shape, either side of the mismatch may be blamed.
        causes = [*op.keywords, *op.output_names, *op.dtypes, "shapes?", "index", "fit"]
        assert re.search(rf"\b({'|'.join(causes)})\b", message), f"no cause is named: {message}"


def _oracle(op):
    names = [kernel.name for kernel in placeops.list_kernels(op, "cpu")]
    return "reference" if "reference" in names else "composite"


def _refusal_by_the_reference(sample):
    try:
        sample.run(place="cpu", variant=_oracle(sample.op))
    except PlaceopsError as error:
        return error
    return None


def _require_good_reason(case, error, place):
    """What the reference computes may be refused only for lack of a kernel."""
    if (expected := _refusal_by_the_reference(case.sample)) is not None:
        assert case.change, f"a valid call was refused: {error}"
        kinds = type(expected), NotFoundError
        assert isinstance(error, kinds), f"expected {expected!r}, got {error!r}"
        return
    assert isinstance(error, NotFoundError), f"a valid call was refused: {error}"
    options = {"place": place, "variant": case.variant}
    account = placeops.explain(case.sample.op, **case.sample.inputs, **case.sample.attrs, **options)
    assert "runs: kernel" not in str(account), f"there is a kernel, and yet: {error}"


def _replays(op, given, options):
    """The results of a captured call's second run, which is compiled, and of a plain replay."""
    captured = placeops.capture(functools.partial(run_op, op, **options), place=options["place"])
    return [op.unpack(captured(*map(given.get, op.input_names))) for _ in range(3)][1:]


def _judge(case, given, place, rng):
    sample, op = case.sample, case.sample.op
    wanted = [name for name in op.output_names if rng.random() < 0.8] or list(op.output_names)
    options = {"place": place, "variant": case.variant, "outputs": wanted, **sample.attrs}
    if not case.change and rng.random() < 0.2:  # a plan made for clean arrays must not serve others
        run_op(op, *map(sample.inputs.get, op.input_names), **options)
    result = op.unpack(run_op(op, *map(given.get, op.input_names), **options))
    assert not case.must_refuse, "the call was accepted"
    for name, array in given.items():
        plain = np.asarray(array)
        native = plain if plain.dtype.isnative else plain.byteswap()
        assert native.tobytes() == sample.inputs[name].tobytes(), f"{name} was written"
    if not case.consistent:
        return
    results = [result, *(_replays(op, given, options) if rng.random() < _CAPTURED else ())]
    for each in results:
        outputs = {name: each[name] for name in wanted}
        assert_matches(sample, outputs)


def run_case(number, place):
    """Returns "right", "ran" (no one right answer exists) or "refused", and the kernel's key.

    Anything else is an AssertionError that describes the call.
    """
    rng = np.random.default_rng(number)
    case = draw(place, rng)
    given, forms = dict(case.sample.inputs), {}
    for name, array in given.items():
        if type(array) is np.ndarray and array.dtype.kind not in "OU":
            given[name], forms[name] = disguise(array, rng, prefer_broadcast=case.repeats)
    key = case.sample.op.name, case.variant
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                _judge(case, given, place, rng)
            except (InvalidArgumentError, NotFoundError, OutOfMemoryError) as error:
                _require_cause(case, error)
                if not case.must_refuse:
                    _require_good_reason(case, error, place)
                return "refused", key
    except Exception as error:
        finding = str(error) if type(error) is AssertionError else traceback.format_exc(-3)
        raise AssertionError(f"{_describe(case, forms)}\n{finding.strip()}") from error
    return "right" if case.consistent else "ran", key
