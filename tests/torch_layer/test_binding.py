"""A call's checks are kept by its signature, and never serve a call that differs."""

import pytest

import placeops
from placeops import InvalidArgumentError, NotFoundError

pytestmark = pytest.mark.peers


def test_a_tracked_call_is_bound_once_for_all_shapes(torch, run_op, leaf, monkeypatch):
    from placeops.interop.torch import binding

    for _ in range(2):  # the first may register kernels, which drops what was kept
        run_op("softmax", leaf(2, 3), axis=0)
    monkeypatch.delattr(binding, "bind")
    x = leaf(4, 5)
    found, expected = run_op("softmax", x, axis=0), x.softmax(0)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x, x)) for y in (found, expected)))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_what_differs_from_a_bound_call_is_checked_again(torch, run_op, leaf):
    x = leaf(2, 2)
    run_op("matmul", x, x, transpose_x=True)
    for y, keywords, message in [
        (x.to("meta"), {}, "different devices"),
        (x.to_sparse(), {}, "layout torch.sparse_coo"),
        (torch.nested.nested_tensor([x.detach()], requires_grad=True), {}, "nested"),
        (x, {"transpose_x": 1.0}, "transpose_x"),
        (x, {"variant": []}, "variant"),
        (x, {"outputs": ["none"]}, "unknown output"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            run_op("matmul", x, y, **{"transpose_x": True} | keywords)


def test_inputs_that_are_converted_are_converted_each_time(torch, run_op, leaf):
    x = leaf(4, 4)
    narrow = x.bfloat16()
    with pytest.raises(InvalidArgumentError, match="never cast"):
        run_op("mul", narrow, x)
    for _ in range(2):
        torch.testing.assert_close(run_op("add", x, y=2), x + 2)
        assert len(run_op("split", x, num_or_sections=2)) == 2
        with torch.autocast("cpu"):
            assert run_op("mul", narrow, x).dtype == torch.float32


def test_the_grad_mode_and_requires_grad_are_in_the_signature(torch, run_op, leaf, define):
    define("twice", lambda ctx, x: 2 * x)
    x = leaf(2, dtype=torch.float64)
    run_op("twice", x.detach(), place="cpu")
    with torch.no_grad():
        run_op("twice", x, place="cpu")
    with pytest.raises(NotFoundError, match="x requires grad"):
        run_op("twice", x, place="cpu")


def test_a_tracked_call_on_plain_tensors_inside_a_transform(torch, run_op, leaf):
    weight, x = leaf(3), torch.randn(2, 3)

    def slopes(silu):
        loss = lambda row: (row * silu(weight)).square().sum()  # noqa: E731
        rows = torch.vmap(torch.func.grad(loss))(x)
        return rows, torch.autograd.grad(rows.sum(), weight)

    with placeops.trace() as trace:
        found = slopes(lambda x: run_op("silu", x))
    assert "silu_grad" in {event.name for event in trace.events}
    torch.testing.assert_close(found, slopes(torch.nn.functional.silu))
