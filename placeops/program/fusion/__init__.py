"""The passes that fit a Program to a place. docs/passes.md says what they do.

The Editor applies rules and holds every check of safety. `patterns` is the vocabulary, and each
other module here is a family of rules.
"""

from placeops.registry import Place, require
from placeops.registry.internal import brief

from ..editor import Editor
from ..folding import DerivedConstants
from ..ir import Program
from .affine import fold_affine, precompute_batch_norm
from .attention import drop_expands_in_attention, recognize_attention
from .epilogues import fuse_epilogue, fuse_group_norm_silu, fuse_skip_layernorm
from .layout import shuffle_to_nhwc, to_nhwc, wants_nhwc
from .movement import (
    fold_constants,
    merge_moves,
    sink_expand,
    transpose_in_matmul,
    transpose_weight_in_matmul,
)
from .quantization import (
    fuse_requantization,
    fuse_weight_only_bias,
    gather_codes,
    integer_product,
    weight_only_product,
)
from .recognition import (
    absorb_scale_and_bias,
    recognize_activation,
    recognize_group_norm,
    recognize_norm,
    recognize_softmax,
)

__all__ = ["check_optimize", "optimized"]


def check_optimize(optimize: object) -> None:
    """Check the option of `capture` and `load` that turns the passes on or off."""
    require(isinstance(optimize, bool), f"optimize must be True or False, got {brief(optimize)}.")


def optimized(program: Program, place: Place, constants: DerivedConstants) -> Program:
    """Run all the passes, and return the Program that they make for a place."""
    editor = Editor(program, place, constants, keep_user_kernels=True)
    editor.sweep(transpose_weight_in_matmul, sink_expand)
    editor.sweep(fold_constants, recognize_group_norm, merge_moves)
    editor.sweep(
        recognize_activation,
        recognize_norm,
        recognize_softmax,
        absorb_scale_and_bias,
        recognize_attention,
        drop_expands_in_attention,
    )
    editor.sweep(
        integer_product,
        fuse_requantization,
        weight_only_product,
        fuse_weight_only_bias,
        gather_codes,
    )
    editor.sweep(fold_affine, backwards=True)
    if wants_nhwc(editor):
        editor.sweep(to_nhwc, shuffle_to_nhwc)
    editor.sweep(merge_moves, precompute_batch_norm)
    editor.sweep(fuse_epilogue, fuse_group_norm_silu, backwards=True)
    editor.sweep(fuse_skip_layernorm, merge_moves, transpose_in_matmul)
    return editor.program()
