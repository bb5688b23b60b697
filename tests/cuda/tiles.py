"""Lets small calls take the paths of large ones."""

import contextlib
from unittest import mock

from placeops.registry import state

from .graph_checks import module


@contextlib.contextmanager
def small_tiles(place, tile_bytes):
    limits = {
        "fused.attention.blocks": {"TILE_BYTES": tile_bytes, "_LEAST_CAUSAL_QUERIES": 8},
        "fused.convolution.products": {
            "_TILE_BYTES": tile_bytes,
            "_LEAST_PIXELS": 8,
            "_SHARED_ROWS": 2,
        },
    }
    with contextlib.ExitStack() as stack:
        stack.callback(state.forget_plans)
        for name, values in limits.items():
            stack.enter_context(
                mock.patch.multiple(module(place.partition(":")[0], name), **values)
            )
        state.forget_plans()
        yield
