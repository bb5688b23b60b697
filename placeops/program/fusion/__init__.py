"""The passes that fit a Program to a place. docs/passes.md says what they do.

`graph` applies rules and holds every check of safety, with `target` for the place's kernels.
`patterns` is the vocabulary, and each other module is a family of rules.
"""

from contextlib import closing

from placeops.registry import Place, require
from placeops.registry.internal import brief

from ..folding import DerivedConstants
from ..ir import Program
from .affine import fold_affine, precompute_batch_norm
from .attention import recognize_attention
from .epilogues import fuse_epilogue, fuse_group_norm_silu, fuse_skip_layernorm
from .graph import Graph
from .layout import shuffle_to_nhwc, to_nhwc, wants_nhwc
from .movement import fold_constants, merge_moves, transpose_in_matmul, transpose_weight_in_matmul
from .recognition import (
    absorb_scale_and_bias,
    recognize_activation,
    recognize_group_norm,
    recognize_norm,
    recognize_softmax,
)

__all__ = ["DerivedConstants", "check_optimize", "optimized"]


def check_optimize(optimize: object) -> None:
    """Check the option of `capture` and `load` that turns the passes on or off."""
    require(isinstance(optimize, bool), f"optimize must be True or False, got {brief(optimize)}.")


def optimized(program: Program, place: Place, constants: DerivedConstants) -> Program:
    """Run all the passes, and return the Program that they make for a place."""
    with closing(Graph(program, place, constants)) as graph:
        _run_passes(graph)
        return graph.program() if graph.is_changed else program


def _run_passes(graph: Graph) -> None:
    graph.sweep(transpose_weight_in_matmul)
    graph.sweep(fold_constants, recognize_group_norm, merge_moves)
    graph.sweep(
        recognize_activation,
        recognize_norm,
        recognize_softmax,
        absorb_scale_and_bias,
        recognize_attention,
    )
    graph.sweep(fold_affine, backwards=True)
    if wants_nhwc(graph):
        graph.sweep(to_nhwc, shuffle_to_nhwc)
    graph.sweep(merge_moves, precompute_batch_norm)
    graph.sweep(fuse_epilogue, fuse_group_norm_silu, backwards=True)
    graph.sweep(fuse_skip_layernorm, merge_moves, transpose_in_matmul)
