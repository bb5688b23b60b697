"""Each float64 output of each built-in op as a loss, for the tests of every front end."""

from typing import NamedTuple

import numpy as np

from placeops import get_op, list_ops, run_op, value_and_grad
from placeops.testing.samples import build_sample, cases_for
from tests.support import randn

_OPS = [op for op in map(get_op, list_ops()) if op.builtin and not (op.forward or op.stop_gradient)]
_OPS = [op for op in _OPS if op.gradient or op.name.startswith("fused_")]
_OPS = [op for op in _OPS if "float64" in op.dtypes and op.name != "cast"]  # for the differences
SEVERAL_OUTPUTS = [op.name for op in _OPS if op.outputs[1:]]
SINGLE_OUTPUT = [op.name for op in _OPS if not op.outputs[1:]]


def leaves(value):
    return list(value) if isinstance(value, list | tuple) else [value]


def mapped(function, *values):
    """Over the tensors of one input or output, which may be a list."""
    if isinstance(values[0], list | tuple):
        return list(map(function, *values))
    return function(*values)


class Block(NamedTuple):
    op: object
    inputs: dict
    """Those to differentiate in."""
    others: dict
    output: str
    cotangent: object

    def arguments(self, inputs):
        return self.others | inputs

    def loss(self, inputs, run_op=run_op, convert=np.asarray):
        out = self.op.unpack(run_op(self.op.name, **self.arguments(inputs)))[self.output]
        pairs = zip(leaves(out), leaves(self.cotangent), strict=True)
        return sum((x * convert(weight)).sum() for x, weight in pairs)

    def by_value_and_grad(self):
        return value_and_grad(self.loss)(self.inputs)[1]

    def assert_equal(self, found, expected):
        for name, gradients in expected.items():
            for mine, theirs in zip(leaves(found[name]), leaves(gradients), strict=True):
                mine = np.zeros_like(theirs) if mine is None else mine
                np.testing.assert_allclose(mine, theirs, 1e-10, 1e-11, err_msg=self.output)

    def assert_is_the_slope(self, gradients, step=1e-6):
        """By central differences, along a random direction in each input."""
        gradient = self.op.gradient
        if gradient and gradient.substitute:  # the differences would not hold those constant
            return
        for name, x in self.inputs.items():
            project = gradient.project.get(name, np.asarray) if gradient else np.asarray
            direction = mapped(lambda x, project=project: project(wide(x, seed=7)), x)
            ends = [mapped(lambda x, d, h=h: x + h * d, x, direction) for h in (step, -step)]
            ahead, behind = (self.loss(self.inputs | {name: end}) for end in ends)
            terms = leaves(mapped(np.multiply, gradients[name], direction))
            size = sum(np.abs(each).sum() for each in terms) + abs(ahead) * 1e-2 + 1e-2
            error = abs(sum(each.sum() for each in terms) - (ahead - behind) / (2 * step))
            assert error <= 1e-6 * size, (self.output, name)


def wide(like, seed):
    return randn(*like.shape, dtype="float64", seed=seed)


def blocks_of(name):
    """For the op's first ordinary case, and for its first that sets is_test."""
    op = get_op(name)
    cases = [case for case in cases_for(op, "float64") if case.kind in ("ordinary", "ragged")]
    testing = [case for case in cases if case.arguments.get("is_test") and name != "eigvalsh"]
    for case in cases[:1] + testing[:1]:
        sample = build_sample(op, case, "float64").canonical()
        flat = [sample.inputs.get(x) for x in sample.op.input_names]
        given = dict(zip(op.input_names, sample.op.grouped(flat), strict=True))
        held = op.gradient.substitute if op.gradient else ()
        inputs = {
            name: mapped(np.array, x)
            for name, x in given.items()
            if x is not None and leaves(x)[0].dtype.kind == "f" and name not in held
        }
        others = {k: x for k, x in given.items() if k not in inputs} | sample.attrs
        for output, value in op.unpack(run_op(name, **inputs, **others)).items():
            if value is not None and leaves(value)[0].dtype.kind == "f":
                yield Block(op, inputs, others, output, mapped(lambda x: wide(x, seed=3), value))
