"""Reads what torch.export makes: a program `in_memory`, or one that is `serialized` in a .pt2 file.

Each gives an FX graph and a `signature`. `retracing` breaks that graph into the operators of
`aten`, and `whole` makes the Graph, with the `conditions` on its sizes.
"""

from . import conditions  # noqa: F401 - an unpickled Model needs its entry
