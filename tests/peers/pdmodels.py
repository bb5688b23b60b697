"""Saves models in Paddle 2's format, which Paddle 3 writes under FLAGS_enable_pir_api=0."""

# ruff: noqa: E501, SIM905 - the table reads best with many cases to a line
import importlib
import pickle
import re
from pathlib import Path

from tests.peers import paddle_models
from tests.peers.paddle_models import IMAGE, LAYERS, ROW, build, draw, paddle_inference

# Paddle 3.3 cannot write these in the old format, or run them. OPS spells out most of their ops.
NEW_ONLY = re.compile(
    r"GELU|\.Sigmoid|Tanh\(|Softplus|GLU|epsilon=0.1|LocalResp|normalize|LPPool|Fractional|argmax"
    r"|roll|tri[ul]\(|expand_as|_C_ops|sum\(|scale_factor=\[2, 1.5|scaled_dot|RReLU|use_global_stats"
)
INDEX = "old('arg_max', 'int64', X=x, axis=1, keepdims=True)"
# fmt: off
OPS = {
    "old arithmetic": ([ROW, ROW], [
        "x + y", "x - y[0]", "x * y", "x / y", "x // y", "x % y", "2 - x * 3", "x**2", "(x * x) ** y",
        *(f"old({kind!r}, X=x)" for kind in "abs sign floor ceil round trunc square reciprocal exp expm1 erf sin cos tan atan sinh cosh tanh asinh sigmoid gelu softplus mean".split()),
        *(f"old({kind!r}, X=x * x)" for kind in "sqrt rsqrt log log2 log10 log1p".split()),
        *(f"old({kind!r}, 'bool', X=x / (y > 0).astype('float32'))" for kind in ("isnan_v2", "isinf_v2", "isfinite_v2")),
        *(f"old({kind!r}, X=x, Y=y)" for kind in ("elementwise_max", "elementwise_min", "dot")),
        *(f"x.astype('int32') {sign} y.astype('int32')" for sign in ("<", "<=", ">", ">=", "==", "!=")),
        *(f"old('logical_{name}', 'bool', X=x > 0, Y=y > 0)" for name in ("and", "or", "xor")),
        *(f"(x > 0) {sign} (y > 0)" for sign in "&|^"), "~(x > 0)", "old('logical_not', 'bool', X=x > 0)",
        *(f"old('reduce_{name}', X=x, {more})" for name in "sum mean max min prod amax amin".split()
          for more in ("", "dim=[-1], keep_dim=True", "dim=[0, 1], reduce_all=True")),
        *(f"old('reduce_{name}', 'bool', X=x > 0, dim=[1])" for name in ("any", "all")),
        "old('reduce_sum', 'int64', X=x > 0, dim=[1], in_dtype=0, out_dtype=3)",
        "old('gelu', X=x, approximate=True)", "old('softplus', X=x, beta=2.0, threshold=3.0)",
        "old('arg_min', 'int32', X=x, axis=0, dtype=2)", INDEX, "x.cumsum(1)", "x.cumsum()",
        "old('cumsum', X=x, exclusive=True, reverse=True)", "old('logsumexp', X=x, axis=[1])", "x.norm(3, 1)",
        "old('frobenius_norm', X=x, dim=[0, 1])", "p.where(x > y, x, y)", "x.clip(-0.5, 1)", "x.clip(y.min(), y.mean())",
        "p.scale(x, 2.0, 3.0, False)", "p.scale(x, y.max())", "p.add_n([x, y, x])", "x.masked_fill(y > 0, float('-inf'))",
        "p.full_like(x, 3, 'int64')", "old('fill_any_like', X=x, value=0.1)", "p.full([2], 2**40 + 1, 'int64')",
        "old('size', 'int64', Input=x)", "old('matmul_v2', X=x, Y=y, trans_x=True)", "x @ y[0]",
        "old('matmul', X=x, Y=y, transpose_Y=True, alpha=0.3)", "old('matmul', X=x, Y=y, transpose_X=True)",
        "old('bmm', X=x[:, None], Y=y[..., None])", "p.addmm(x[:1].reshape([1, 6]), x.T, y, 0.5, 2.0)",
        "p.einsum('bi,bj->bji', x, y)", "p.linalg.eigvalsh(x.T @ y)", "F.cross_entropy(x, F.softmax(y), soft_label=True)",
        "nn.Bilinear(6, 6, 3)", *(f"old({kind!r}, X=x / 9)" for kind in ("asin", "acos", "atanh")),
        "old('acosh', X=x * x + 2)", "old('atan2', X1=x, X2=y)", "x.topk(2)", "x.topk(1, 0, False)", "old('top_k', extra='Indices', X=x, k=2)",
        "old('argsort', extra='Indices', X=x, descending=True)", "p.scatter(x, p.to_tensor([1]), y[:1])",
        "p.scatter_nd_add(x, p.to_tensor([[1], [1]]), y[:2].reshape([2, 6]))", f"old('put_along_axis', out='Result', Input=x, Index={INDEX}, Value=y[:, :1], Axis=1)",
        "old('where_index', 'int64', Condition=x > 0)", "x.masked_select(y > 0)",
        f"old('take_along_axis', out='Result', Input=x, Index={INDEX}, Axis=1)", f"old('index_sample', X=x, Index={INDEX})",
        f"x.gather({INDEX}, 1)", f"old('index_select', X=x, Index={INDEX}[:, 0], dim=1)", f"F.one_hot({INDEX}, 6)",
        f"F.embedding({INDEX}, y.T, 1)", f"old('lookup_table', Ids={INDEX}, W=y.T)",
    ]),
    "old images": ([IMAGE], [
        *(f"old('elementwise_sub', {operands}, axis={axis})" for operands, axis in [
            ("X=x, Y=x[0, :, 0, 0]", 1), ("X=x[:, :, 0, 0], Y=x", 0), ("X=x, Y=x[0, :, :1, 0]", 1),
            ("X=x, Y=x[0, 0]", 2), ("X=x, Y=x * x", 0),
        ]),
        "old('mul', X=x, Y=x[0, 0].reshape([42, 1]), x_num_col_dims=2)",
        *(f"old('{method}_interp', X=x, interp_method={method!r}, {more})" for method in ("nearest", "bilinear")
          for more in ("out_h=5, out_w=9", "scale=2.0, align_corners=False", "scale=1.5, align_corners=False, align_mode=0",
                       "scale=1.3, align_corners=False, data_layout='NHWC'")),
        "old('flatten2', X=x, axis=2, extra='XShape')", "old('flatten2', X=x, axis=0, extra='XShape')",
        "old('expand', X=x, expand_times=[1, 2, 1, 3])", "old('expand_as_v2', X=x[:, :1], Y=x, target_shape=[-1, 4, 7, 6])",
        "old('reverse', X=x, axis=[1, 3])", "old('roll', X=x, shifts=[1, -2], axis=[1, 2])",
        "old('grid_sampler', out='Output', X=x, Grid=x[..., :2] / 4)",
        "old('tril_triu', X=x, diagonal=1)", "old('tril_triu', X=x, lower=True)", "old('shuffle_channel', X=x, group=2)",
        "x.mean(p.to_tensor([1, 2]))", "old('dropout', extra='Mask', X=x, is_test=True)",
    ]),
}
# fmt: on
GROUPS = OPS | {
    name: (shapes, [x for x in expressions if not NEW_ONLY.search(x)])
    for name, (shapes, expressions) in LAYERS.items()
    if name not in ("arithmetic", "edges", "everyday", "scalars")
}
GROUPS["random"] = paddle_models.RANDOM[0], list(paddle_models.random_layers(0))


def old(kind, dtype="float32", /, out="Out", extra="", **arguments):
    """Append an op to a program in Paddle 2's format. Its tensors are inputs, by slot."""
    helper = importlib.import_module("paddle.base.layer_helper").LayerHelper(kind)
    inputs = {name: x for name, x in arguments.items() if hasattr(x, "block")}
    attrs = {name: x for name, x in arguments.items() if name not in inputs}
    outputs = {x: helper.create_variable_for_type_inference(dtype) for x in (out, *extra.split())}
    helper.append_op(type=kind, inputs=inputs, outputs=outputs, attrs=attrs)
    return outputs[out]


def _matmul(x, y, transpose_y=False):
    return old("matmul_v2", X=x, Y=y, trans_y=transpose_y)


def make(name, folder):
    """Save a group or a vision model, and inputs of two sizes with Paddle Inference's outputs."""
    import paddle

    if name in GROUPS:
        paddle.nn.functional.gelu = lambda x: old("gelu", X=x)
        shapes, expressions = GROUPS[name]
        weighted = ["nn.PReLU()"] * (len(shapes) == 1)  # Paddle Inference wants a weights file
        layer = build(paddle, expressions + weighted, old=old)
    else:
        shapes = [(-1, 3, 32, 32)]
        layer = paddle_models.vision_model(paddle, name, shapes[0])
    paddle.matmul = importlib.import_module("paddle.tensor").matmul = _matmul
    path = paddle_models.save(paddle, layer, shapes, Path(folder, "model")).with_suffix(".pdmodel")
    theirs = paddle_inference(paddle, path)
    runs = [(inputs := draw(shapes, size), theirs(inputs)) for size in (2, 3)]
    path.with_suffix(".pickle").write_bytes(pickle.dumps(runs))
