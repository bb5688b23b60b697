"""A back end's own pass, and the rewrites that the Editor refuses."""

import numpy as np
import pytest

import placeops
from examples.toy_device import toy_device
from placeops import capture, get_op, to_numpy
from placeops.program import Editor, Rewrite
from placeops.registry import get_backend
from placeops.registry.backends import HOST
from tests.program.fusion_checks import assert_same, names, op
from tests.support import randn

X = randn(3, 4)


def fuse_exp_of_sum(editor, call):
    if call.op is get_op("placeops::exp"):
        (total,), (out,) = editor.inputs(call), editor.outputs(call)
        if total.producer and total.producer.op is get_op("placeops::add"):
            new = editor.fused(get_op("exp_of_sum"), *editor.inputs(total.producer))
            yield Rewrite({out: new}, [total])


def swept(program, place, rule=fuse_exp_of_sum):
    editor = Editor(program, place)
    editor.sweep(rule)
    return editor.program()


class Fusing(toy_device.ToyBackend):
    passes = (swept,)


@pytest.fixture
def fused_calls(scratch_registry):
    """The shapes that the fused kernel gets. It takes no more than 5 rows."""
    calls = []
    placeops.register_backend(Fusing())
    placeops.register_op(
        "exp_of_sum",
        inputs=[placeops.Input("x"), placeops.Input("y")],
        outputs=[placeops.Output("out")],
        dtypes=["float32"],
        infer_shape=lambda x, y: x.shape,
    )

    @placeops.register_kernel(
        "exp_of_sum", device="toy", dtypes=["float32"], supports=lambda x, y: x.shape[0] <= 5
    )
    def kernel(ctx, x, y):
        calls.append(x.shape)
        return get_backend("toy").from_numpy(np.exp(to_numpy(x) + to_numpy(y)), 0)

    return calls


def test_a_back_end_fuses_two_ops_into_its_own_wherever_its_kernel_serves(fused_calls):
    captured = capture(lambda x: (x + x.sin()).exp(), place="toy")
    for rows in (2, 2, 3, 4, 9, 5):
        x = randn(rows, 4)
        assert_same(captured(x), np.exp(x + np.sin(x)))
    assert [rows for rows, _ in fused_calls] == [2, 2, 3, 4, 5]


def test_it_does_not_where_the_sum_has_another_reader(fused_calls):
    captured = capture(lambda x: (y := x + x.sin()).exp() * y, place="toy")
    assert_same(captured(X), np.exp(X + np.sin(X)) * (X + np.sin(X)))
    assert not fused_calls


def later_value(editor, out):
    return editor.op("abs", editor.outputs(editor.instructions()[1])[0])


@pytest.mark.parametrize(
    ("replacement", "is_applied"),
    [
        (lambda editor, out: editor.op("abs", *editor.inputs(out.producer)), True),
        (lambda editor, out: editor.op("isnan", *editor.inputs(out.producer)), False),
        (lambda editor, out: editor.transpose(*editor.inputs(out.producer), (1, 0)), False),
        (lambda editor, out: editor.inputs(out.producer)[0], False),
        (lambda editor, out: editor.op("abs", out), False),
        (later_value, False),
    ],
    ids=["sound", "dtype", "shape", "returns an input", "reads itself", "reads a later value"],
)
def test_an_unsound_rewrite_is_refused(replacement, is_applied):
    def rule(editor, call):
        if call.op.name == "sin":
            (out,) = editor.outputs(call)
            yield Rewrite({out: replacement(editor, out)})

    program = capture(lambda x: [x.sin(), op("cos", x)]).program(X)
    assert names(swept(program, HOST, rule)) == ["abs" if is_applied else "sin", "cos"]
