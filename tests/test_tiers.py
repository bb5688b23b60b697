"""Which `make` targets run a test, by its marks. A place may add one to those of its function."""

import itertools
import re

from tests.support import ROOT

MARKS = ("thorough", "peers", "slow", "seeds")


def test_ci_runs_each_test_once_but_none_of_the_long_ones():
    rules = re.findall(r'^(test\S*):.*\n.* -m "(.*?)"', (ROOT / "Makefile").read_text(), re.M)
    in_ci = re.findall(r"^make (test\S*)", (ROOT / ".ci/run").read_text(), re.M)
    for values in itertools.product([False, True], repeat=len(MARKS)):
        marks = dict(zip(MARKS, values, strict=True))
        runs = sum(eval(dict(rules)[target], {}, marks) for target in in_ci)
        assert runs == (not marks["slow"] and not marks["seeds"]), marks
