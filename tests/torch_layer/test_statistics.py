"""Every output has the gradient that `value_and_grad` gives it, also a norm's statistics."""

import io

import numpy as np
import pytest

from placeops import Gradient, InvalidArgumentError, NotFoundError, Output, vjp
from tests.program.derivatives import SEVERAL_OUTPUTS, SINGLE_OUTPUT, blocks_of, leaves, mapped

pytestmark = [
    pytest.mark.peers,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Skipping serialization"),
]


@pytest.mark.parametrize("name", [*SEVERAL_OUTPUTS, *SINGLE_OUTPUT])
def test_every_output_in_every_input(torch, run_op, name):
    for block in blocks_of(name):
        inputs = {
            name: mapped(lambda x: torch.tensor(x, requires_grad=True), x)
            for name, x in block.inputs.items()
        }
        arrays = {k: torch.tensor(x) for k, x in block.others.items() if isinstance(x, np.ndarray)}
        loss = block._replace(others=block.others | arrays).loss(inputs, run_op, torch.tensor)
        assert loss.requires_grad == (block.output not in ("u_out", "v_out"))
        if loss.requires_grad:
            loss.backward()
        found = {name: [x.grad for x in leaves(each)] for name, each in inputs.items()}
        block.assert_equal(found, block.by_value_and_grad())


def losses(torch, run_op):
    """One loss of many side outputs, by our ops and by torch's."""

    def ours(x):
        rows, labels = x.flatten(1), torch.zeros(len(x), dtype=torch.int64)
        y, mean, variance = run_op("group_norm", x, groups=2)
        running = torch.zeros(4, dtype=x.dtype)
        parts = [
            y,
            mean,
            variance,
            run_op("layer_norm", rows, outputs=["y"]).y,
            run_op("rms_norm", rows, epsilon=0.5, outputs=["inv_rms"]).inv_rms,
            run_op("batch_norm", x, running, running).saved_variance,
            run_op("cross_entropy_with_softmax", rows, labels).softmax,
            run_op("eigvalsh", x.mT @ x, outputs=["eigenvectors"]).eigenvectors.square(),
        ]
        return sum(each.sin().sum() for each in parts)

    def theirs(x):
        rows, groups = x.flatten(1), x.view(len(x), 2, -1)
        variance, mean = groups.var(2, correction=0, keepdim=True), groups.mean(2, keepdim=True)
        parts = [
            (groups - mean) * (variance + 1e-5).rsqrt(),
            mean,
            variance,
            (rows - rows.mean(1, True)) * (rows.var(1, correction=0, keepdim=True) + 1e-5).rsqrt(),
            (rows.square().mean(1) + 0.5).rsqrt(),
            x.var((0, 2), correction=0),
            rows.softmax(1),
            torch.linalg.eigh(x.mT @ x).eigenvectors.square(),
        ]
        return sum(each.sin().sum() for each in parts)

    return ours, theirs


def exported(torch, function, x):
    module = type("Loss", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    torch.export.save(torch.export.export(module, (x.detach(),)), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize("way", ["eager", "twice", "compile", "export", "func", "vmap"])
def test_side_outputs_have_torchs_gradients(torch, run_op, leaf, way):
    x = leaf(2, 4, 3, dtype=torch.float64)

    def gradient(function):
        if way == "func":
            return torch.func.grad(function)(x)
        if way == "twice":
            loss = torch.autograd.grad(function(x), x, create_graph=True)[0].square().sum()
        elif way == "compile":
            loss = torch.compile(function, fullgraph=True, backend="aot_eager")(x)
        elif way == "vmap":
            loss = torch.vmap(function)(torch.stack([x, 2 * x])).sum()
        else:
            loss = (exported(torch, function, x) if way == "export" else function)(x)
        return torch.autograd.grad(loss, x)

    torch.testing.assert_close(*map(gradient, losses(torch, run_op)))


def test_an_output_with_no_derivative_is_an_error_once_it_is_in_the_loss(run_op, leaf, define):
    define(
        "pair",
        lambda ctx, x: (2 * x, x * x),
        lambda ctx, x, out_grad: 2 * out_grad,
        outputs=[Output("out"), Output("square")],
        infer_shape=lambda x: (x.shape, x.shape),
        gradient=Gradient(of=["out"], wrt=["x"], reads=["x"]),
    )
    x = leaf(2)
    run_op("pair", x.double()).out.sum().backward()
    assert x.grad.tolist() == [2, 2]
    with pytest.raises(NotFoundError, match="needs the gradient of square in x"):
        run_op("pair", x.double()).square.sum().backward()
    with pytest.raises(NotFoundError, match="needs the gradient of square in x"):
        vjp("pair", [1, 2])[1](square_grad=[1, 1])


def test_vjp_sees_an_edit_of_a_tensor(torch):
    x = torch.ones(3)
    out, pullback = vjp("sin", x)
    x.add_(1)
    with pytest.raises(InvalidArgumentError, match="x was changed in place"):
        pullback(out)
