"""The words and the picture for where an output is wrong."""

import numpy as np
import pytest
from numpy import s_

from placeops.testing.reports.error_map import describe_errors, error_map


def wrong_at(shape, *indices):
    ratio = np.full(shape, 0.5)
    for index in indices:
        ratio[index] = 50
    return ratio


def where(ratio):
    return describe_errors("out", ratio).partition(": ")[2]


def test_the_whole_line():
    assert describe_errors("out", wrong_at((4, 131), s_[:, 128:])) == (
        "12 of 524 elements are wrong: "
        "all of out[:, 128:], the tail of axis 1 after a multiple of 128"
    )


@pytest.mark.parametrize(
    ("shape", "index", "words"),
    [
        ((4, 5), s_[:], "all of out"),
        ((4, 5), s_[2, 3], "out[2, 3]"),
        ((129,), s_[128:], "all of out[128:], the tail of axis 0 after a multiple of 128"),
        (
            (3, 67, 5),
            s_[:, 64:],
            "all of out[:, 64:, :], the tail of axis 1 after a multiple of 64",
        ),
        ((9, 50), s_[3], "all of out[3, :], one row"),
        ((7, 50), s_[:, -1], "all of out[:, 49], the last column"),
        ((7, 50), s_[1:], "all of out[1:, :], all but the first row"),
        ((4, 5000), s_[:, 1024:], "all of out[:, 1024:], all but the first 1,024 columns"),
        ((20, 50), s_[[2, 3, 11]], "all of out[[2, 3, 11], :], 3 rows"),
        ((40, 50), s_[[2, 3, 11, 17, 30, 31]], "all of out[[2, 3, 11, ...], :], 6 rows"),
        ((5, 64), s_[:, 3::4], "all of out[:, 3::4], every 4th column"),
        ((100,), s_[::2], "all of out[::2], every 2nd element"),
        ((99, 99), s_[32:64, 64:96], "all of out[32:64, 64:96], one tile of 32x32"),
        ((99, 99), s_[3:8, 5:9], "all of out[3:8, 5:9], a block of 5x4"),
        ((2, 3, 4, 5), s_[:, 1], "all of out[:, 1, :, :], one index of axis 1"),
        ((3, 128), s_[:, np.arange(128) % 32 > 29], "all of out[:, i1], where i1 % 32 is 30 to 31"),
    ],
)
def test_slices(shape, index, words):
    assert where(wrong_at(shape, index)) == words


def test_outside_a_tile():
    assert where(wrong_at((99, 80), s_[32:], s_[:, 32:])) == (
        "all of out outside out[:32, :32], so only the first tile of 32x32 is right"
    )
    assert where(wrong_at((131, 67), s_[128:], s_[:, 64:])).endswith("the tails of axes 0 and 1")
    assert "outside out[32:64, 16:32]" in where(50.5 - wrong_at((99, 80), s_[32:64, 16:32]))


def test_flat_ranges():
    ratio = np.zeros((1031, 1033), np.float32)
    ratio.flat[2**20 :] = np.inf
    assert where(ratio) == (
        "all of out.flat[1048576:], a flat tail, past element 2^20 of the flattened output"
    )
    ratio = np.zeros((7, 33))
    ratio.flat[3::4] = 2
    assert where(ratio) == "all of out.flat[3::4], every 4th element of the flattened output"


def test_triangles():
    full = np.full((3, 20, 20), 9.0)
    assert where(np.triu(full, 1)) == "all of triu(out, 1), the upper triangle"
    assert where(np.tril(full[0])) == "all of tril(out, 0), the lower triangle"
    assert where(9 * np.eye(20)) == "all of diagonal(out, 0), one diagonal"


def test_elements_that_are_right_by_luck_do_not_hide_the_pattern():
    luck = np.random.default_rng(0).random((131, 131)) < 0.4
    assert where(wrong_at(luck.shape, s_[:, 128:]) * luck).startswith("some of out[:, 128:], the t")
    assert where(np.triu(9.0 * ~luck, 1)) == "most of triu(out, 1), the upper triangle"
    assert "outside out[:64, :64]" in where(wrong_at(luck.shape, s_[64:], s_[:, 64:]) * luck)


@pytest.mark.parametrize("shape", [(5000,), (70, 90), (5, 6, 7, 30), (4, 1031)])
@pytest.mark.parametrize("share", [0.002, 0.05, 0.5])
def test_chance_is_no_pattern(shape, share):
    draws = (np.random.default_rng(seed).random(shape) < share for seed in range(20))
    lines = [where(9.0 * each) for each in draws if each.sum() > 4]  # fewer are simply listed
    assert sum(not line.startswith("scattered") for line in lines) <= 1


def test_a_slice_that_is_named_holds_every_wrong_element():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        shape = rng.choice([1, 2, 3, 9, 17], rng.integers(1, 4))
        index = tuple(slice(*sorted(rng.integers(0, n + 1, 2)), rng.integers(1, 3)) for n in shape)
        wrong = (wrong_at(shape, index[: rng.integers(4)]) > 1) & (
            rng.random(shape) < rng.choice([0.5, 1])
        )
        share, _, rest = where(9.0 * wrong).partition(" of ")
        text = rest.rpartition("], ")[0] + "]"
        if text.startswith(("out[", "out.")) and text.count("[") == 1 and "i" not in text:
            named = eval(text, {"out": wrong})
            assert named.sum() == wrong.sum(), text
            assert named.all() == (share == "all"), text


def test_no_axes_and_no_elements():
    assert describe_errors("out", np.array(np.inf)) == "the one element of out is wrong"
    assert describe_errors("out", np.zeros((0, 3))) == "0 of 0 elements are wrong"
    assert (error_map(np.array(5.0)), error_map(np.zeros((0, 3)))) == (["1"], [])


def test_levels():
    ratio = np.array([0, 1, 1.01, 10, 11, 1e6, 1e300, np.inf, np.nan])
    assert error_map(ratio) == ["..11267!!"]


def test_a_narrow_tail_stays_visible():
    assert error_map(wrong_at((7, 9, 4097), s_[..., -1])) == ["." * 95 + "2"] * 48
    assert error_map(wrong_at((4097, 2), s_[-1])) == [".."] * 47 + ["22"]
