"""What OpInfo's samples leave out: special values, ties, bad indices and changing sizes."""

import math

import pytest

from placeops import InvalidArgumentError, NotFoundError

pytestmark = pytest.mark.peers

SPECIAL = [-math.inf, -1e30, -3, -1, -0.5, -0.0, 0, 1e-30, 0.5, 1, 2.5, 7, 1e30, math.inf, math.nan]
UNARY = """abs angle ceil erfc exp2 expm1 floor frac log1p log2 neg reciprocal relu round rsqrt
sigmoid sign signbit sqrt trunc"""
BINARY = "atan2 copysign floor_divide fmax fmin fmod hypot logaddexp maximum pow remainder xlogy"
WHOLE = "add sub mul floor_divide fmod remainder true_divide maximum lt eq bitwise_xor copysign"
ALONG = "cummax cummin cumprod logcumsumexp max median min"


@pytest.fixture
def agree(torch, compiled):
    """Asserts that a function that returns a dict gives eager's results for each set of inputs."""

    def check(function, *calls, signed="", **options):
        ours = compiled(function, **options)
        for inputs in calls:
            found, wanted, wrong = ours(*inputs), function(*inputs), []
            for name, x in wanted.items():
                try:
                    torch.testing.assert_close(found[name], x, rtol=1e-5, atol=0, equal_nan=True)
                    if name in signed.split():
                        assert torch.equal(found[name][x == 0].signbit(), x[x == 0].signbit())
                except AssertionError as error:
                    wrong.append(f"{name}: {error}")
            assert not wrong, "\n".join(wrong)

    return check


@pytest.mark.slow
def test_special_values(torch, agree):
    def function(x, y):
        return (
            {name: getattr(torch, name)(x) for name in UNARY.split()}
            | {name: getattr(torch, name)(x, y) for name in BINARY.split()}
            | {"quotient": torch.div(x, y, rounding_mode="trunc")}
            | {"ldexp": torch.ldexp(x.expand(15, 15), torch.arange(-105, 120, 15))}
        )

    x = torch.tensor(SPECIAL)
    signed = "abs ceil copysign floor fmod neg quotient reciprocal round sqrt trunc"
    agree(function, (x[:, None], x), signed=signed)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int64", "int32", "int8", "uint8"])
def test_integers_at_the_ends_of_their_range(torch, agree, dtype):
    def function(x, y):
        return {name: getattr(torch, name)(x, y) for name in WHOLE.split()} | {
            "quotient": torch.div(x, y, rounding_mode="trunc"),
            "shifts": torch.stack([x << 3, x >> 3]),
            "sign": x.sign(),
            "beyond": torch.stack([x < 100, x == 7, x > -1]),
        }

    ends = torch.iinfo(dtype := getattr(torch, dtype))
    x = torch.tensor([ends.min, ends.min + 1, -7, -2, 0, 1, 2, 7, ends.max]).to(dtype)
    agree(function, (x[:, None], x[x != 0]))


@pytest.mark.slow
def test_ties_and_nan_along_an_axis_of_any_size(torch, agree):
    def function(x, keys):
        edges = x[0].sort().values
        return {name: getattr(torch, name)(x, 1) for name in ALONG.split()} | {
            "nanmedian": [x.nanmedian(1).values, x[:3].nanmedian(1).indices],  # any NaN would do
            "sort": x.sort(stable=True, descending=True),
            "mode": x.nan_to_num().mode(1).values,
            "searches": [torch.searchsorted(edges, keys, right=side) for side in (False, True)],
            "views": [x.unfold(1, 3, 2) + 0, x.diagonal(1) + 0],
            "diagonal_scatter": x.diagonal_scatter(x[:, 0], 0),
        }

    def inputs(size):
        x = torch.randint(-2, 3, (5, size), generator=torch.Generator().manual_seed(0)).float()
        x[1, 2], x[2, 1::2], x[3], x[4, :2] = math.nan, math.nan, math.nan, -math.inf
        return x, torch.tensor(SPECIAL)

    agree(function, inputs(6), inputs(7), inputs(19), dynamic=True)


@pytest.mark.slow
def test_a_tensor_that_the_function_writes_out(torch, agree):
    def function(x):
        return {
            "y": x * torch.tensor([1.0, 2, 3]),
            "padded": torch.constant_pad_nd(x > 1, [1, 0], 2),
        }

    agree(function, (torch.rand(3),), (torch.rand(3, requires_grad=True),))


def test_as_strided_follows_the_layout_or_is_refused(torch, agree, compiled):
    def function(x):
        return {"read": x.as_strided((3, 4), (2, 3), 25) + 0}

    x = torch.arange(80.0).view(4, 4, 5)
    agree(function, (x[1:3],), (x[1:3].permute(2, 0, 1),), dynamic=False)
    with pytest.raises(InvalidArgumentError, match="another storage offset"):
        compiled(function, dynamic=False)(x[:2])
    for rows, words in ((slice(0, 4, 2), "gaps"), (slice(2, 4), "outside its tensor")):
        with pytest.raises(NotFoundError, match=words):
            compiled(lambda x, rows=rows: function((x + 1)[rows]), dynamic=False)(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: x.take(at + 6),
        lambda x, at: x.take(at - 8),
        lambda x, at: x.put(at + 6, x[0, :2]),
        lambda x, at: x[at, at + 2],
        lambda x, at: x[at - 3, at],
        lambda x, at: x.masked_scatter(x > 0, at.float()),
        lambda x, at: x.repeat_interleave(at * 5 - 1, 0, output_size=3),
    ],
)
def test_an_index_out_of_range_is_an_error(torch, compiled, function):
    inputs = torch.ones(2, 3), torch.arange(2)
    with pytest.raises((IndexError, RuntimeError)):
        function(*inputs)
    with pytest.raises(InvalidArgumentError, match=r"ind(ex|ices)"):
        compiled(function)(*inputs)


@pytest.mark.parametrize("padding", ["border", pytest.param("reflection", marks=pytest.mark.slow)])
def test_grid_sample_has_no_slope_on_the_border(torch, compiled, padding):
    def function(x, grid):
        return torch.nn.functional.grid_sample(x, grid, padding_mode=padding, align_corners=True)

    x = torch.arange(12.0).view(1, 1, 3, 4) ** 2
    grid = torch.tensor([[[[-1, 0.3], [1, -1], [-3, 1], [0.2, 0.3]]]], requires_grad=True)
    found, wanted = (
        torch.autograd.grad(f(x, grid).sum(), grid) for f in (compiled(function), function)
    )
    torch.testing.assert_close(found, wanted)


@pytest.mark.slow
def test_soft_margin_loss_keeps_its_small_gradients(torch, compiled):
    loss, x = torch.nn.functional.soft_margin_loss, torch.arange(20.0, requires_grad=True)
    found, wanted = (torch.autograd.grad(f(x, torch.ones(20)), x) for f in (compiled(loss), loss))
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=0)


@pytest.mark.slow
def test_random_numbers_have_torch_s_distributions(torch, compiled):
    """By Kolmogorov and Smirnov's statistic, which passes 0.03 once in 10^7 times."""

    def function(x):
        return [
            torch.randint(-3, 4, x.shape),
            torch.randint_like(x, 2**20),
            x.clone().uniform_(2, 5),
            x.clone().normal_(1, 3),
            x.clone().exponential_(4),
            torch.normal(x, 2 * x),
            torch.bernoulli(x / 4),
        ]

    x = torch.ones(20_000)
    for pair in zip(compiled(function)(x), function(x), strict=True):
        below = [torch.searchsorted(each.sort().values, torch.cat(pair)) for each in pair]
        assert (below[0] - below[1]).abs().max() < 0.03 * len(x)
