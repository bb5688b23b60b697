"""`record`, and the check of what it saved."""

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, capture, run_op, value_and_grad
from placeops.cli import main
from placeops.testing import check_backend, record, replay
from placeops.testing.calls import list_calls, load_call
from tests.support import randn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "calls"


def test_each_distinct_call_is_saved_once_with_its_values(path):
    x = randn(3, 5, dtype="bfloat16")
    with record(path) as recording:
        for offset in (0, 1):
            run_op("softmax", x + x.dtype.type(offset), variant="composite")
        run_op("softmax", x, axis=0, variant="composite")
        run_op("concat", [x, x[:1]])
        run_op("full", shape=[2], fill_value=np.inf)
    assert [call.op.name for call in list_calls(path)] == ["softmax", "softmax", "concat", "full"]
    assert recording.count == 4
    np.testing.assert_array_equal(load_call(path, 0, 0).inputs["x"], x, strict=True)
    assert load_call(path, 3, 0).run()["out"].tolist() == [np.inf] * 2


def test_a_large_input_is_drawn_again_with_its_extremes(path):
    x = randn(100, 500)
    x[3, 4], x[50, 60], x[70, 80] = 99, -77, -np.inf
    with record(path, max_values=2000):
        run_op("exp", x)
    assert path.stat().st_size < 10_000
    drawn = load_call(path, 0, 0).inputs["x"]
    assert (drawn.shape, drawn.max(), *np.unique(drawn)[:2]) == (x.shape, 99, -np.inf, -77)
    assert np.isinf(drawn).sum() == 1


def test_a_training_step_is_checked_on_another_place(path):
    def loss(table, ids):
        rows = run_op("embedding", ids, table) + 100
        return (run_op("layer_norm", rows, variant="reference").y ** 2).mean()

    with record(path, max_values=0):
        capture(value_and_grad(loss))(randn(50, 8), np.arange(2000) % 50)
    report = check_backend("npu", calls=path)
    assert report.ok, report
    assert {"embedding_grad", "layer_norm_grad"} <= {each.op for each in report.results}
    assert main(["check", "--place", "npu", "--calls", str(path), "--op", "embedding"]) == 0


def test_a_fault_at_the_users_size_is_found_and_saved(path, tmp_path, scratch_registry):
    @placeops.register_kernel("exp", device="cpu", dtypes=["float32"], name="one_block")
    def kernel(ctx, x):
        with np.errstate(all="ignore"):
            return np.where(np.arange(x.size).reshape(x.shape) < 5000, np.exp(x), 0)

    with record(path):
        run_op("exp", randn(2, 3000))
    (failure,) = check_backend("cpu", calls=path, save_to=tmp_path).failures
    assert failure.id == "exp/float32/one_block/call-0"
    assert replay(failure.saved).status == "failed"


def test_a_call_that_the_place_cannot_run_fails(path):
    with pytest.raises(ZeroDivisionError), record(path):  # noqa: PT012 - the file is still written
        run_op("exp", randn(2))
        run_op("exp", np.ones(2))
        raise ZeroDivisionError
    report = check_backend("npu", calls=path)
    assert (report.ok, report.missing) == (False, [("exp", "float64")])


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short"])
def test_a_damaged_file_is_named(path, content):
    path.write_bytes(content)
    with pytest.raises(InvalidArgumentError, match="not a readable file of calls"):
        check_backend("cpu", calls=path)


def test_a_call_that_was_refused_is_not_kept(path):
    with record(path):
        with pytest.raises(InvalidArgumentError):
            run_op("gather", randn(3), [7])
        run_op("gather", randn(3), [1])
    assert check_backend("cpu", calls=path).ok


def test_a_fault_with_some_outputs_unwanted_is_found(path, scratch_registry):
    @placeops.register_kernel("add_grad", device="cpu", dtypes=["float32"])
    def kernel(ctx, x, y, out_grad):
        return out_grad * 1, out_grad * (1 if ctx.outputs.x_grad else -1)

    with record(path):
        run_op("add_grad", *[randn(3)] * 3, outputs=["y_grad"])
    assert [each.check for each in check_backend("cpu", calls=path).failures] == ["combinations"]
