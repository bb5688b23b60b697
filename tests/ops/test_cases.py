"""Every kernel of every place, on the cases that its op carries."""

import pytest

import placeops
from placeops.testing import (
    assert_matches,
    assert_matches_differences,
    build_sample,
    case_id,
    cases_for,
)
from tests.support import OPS, kernels_on


def samples(place, name, kinds):
    op = placeops.get_op(name)
    found = [
        (kernel, case, build_sample(op, case, kernel.dtype))
        for kernel in kernels_on(place, name)
        for case in cases_for(op, kernel.dtype)
        if case.kind in kinds
    ]
    assert found
    return found


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("kind", ["ordinary", "ragged", "hard", "empty"])
def test_values_match_float64(place, op, kind):
    for kernel, case, sample in samples(place, op, [kind]):
        print(case_id(op, kernel.dtype, case), kernel.name)
        assert_matches(sample, sample.run(place=place, variant=kernel.name), analytic_only=True)


@pytest.mark.parametrize("op", [name for name in OPS if name.endswith("_grad")])
def test_gradients_match_finite_differences(place, op):
    for kernel, case, sample in samples(place, op, ["ordinary", "ragged"]):
        print(case_id(op, kernel.dtype, case), kernel.name)
        assert_matches_differences(sample, sample.run(place=place, variant=kernel.name))


@pytest.mark.parametrize("op", OPS)
def test_invalid_cases_are_refused(place, op):
    for _, case, sample in samples(place, op, ["invalid"]):
        with pytest.raises(placeops.InvalidArgumentError) as caught:
            sample.run(place=place)
        message = str(caught.value)
        assert message.startswith(f"{op}: ")
        assert case.error in message
        assert len(message.splitlines()) <= 5
