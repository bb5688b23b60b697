"""The table of Paddle 2's ops. Each row says which of Paddle 3's it is, and holds its defaults."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .translation import OldOp, Rule

RULES: dict[str, Rule] = {}


class Old(NamedTuple):
    """An attribute that had another name."""

    name: str
    default: Any


class Only(NamedTuple):
    """The one value of an attribute that Paddle 3 has dropped."""

    value: Any


UNUSED = object()
"""For an attribute that makes no difference to the result."""


def rule(kinds: str, outputs: str = "Out") -> Callable[[Callable[[OldOp], Any]], None]:
    return lambda translate: RULES.update(
        dict.fromkeys(kinds.split(), Rule(translate, outputs.split()))
    )


def _attributes(op: OldOp, specs: dict[str, Any]) -> dict[str, Any]:
    attrs = {}
    for name, spec in specs.items():
        if spec is UNUSED:
            op.ignore(name)
        elif isinstance(spec, Only):
            op.only(**{name: spec.value})
        else:
            read = op.dtype if name == "dtype" else op.attr
            attrs[name] = read(*spec) if isinstance(spec, Old) else read(name, spec)
    if attrs.get("data_format") == "AnyLayout":
        attrs["data_format"] = "NCHW"
    return attrs


def row(kinds: str, inputs: str = "X", outputs: str = "Out", /, **specs: Any) -> None:
    """Register ops that are one op of Paddle 3. A kind is OLD:NEW if its name has changed.

    `inputs` and `outputs` are slots, in the new op's order. An input such as Min|min is the first
    of those slots that is filled, or else the attribute. `specs` has each attribute's default.
    """
    operands = {x: name for x in inputs.split() if (name := x.rpartition("|")[2]) in specs}
    others = {name: spec for name, spec in specs.items() if name not in operands.values()}
    for kind in kinds.split():
        old, _, new = kind.partition(":")

        @rule(old, outputs)
        def _(op: OldOp, new: str = new or old) -> tuple[int, ...]:
            keys = [
                op.operand(x, specs[operands[x]]) if x in operands else op.input(x)
                for x in inputs.split()
            ]
            return op.emit_many(len(outputs.split()), new, *keys, **_attributes(op, others))


# Convolution, pooling and resizing

for _rank in (2, 3):
    _ones, _zeros = [1] * _rank, [0] * _rank
    _window = {"strides": _ones, "paddings": _zeros}
    _padded = _window | {"padding_algorithm": "EXPLICIT", "data_format": "NCHW"}
    _conv = _padded | {"dilations": _ones, "groups": 1}
    _transposed = _conv | {"output_padding": [], "output_size": []}
    _pool = {"global_pooling": False, "adaptive": False, "ceil_mode": False}
    _any_pool = _padded | _pool | {"pooling_type": str, "exclusive": True}
    _kernel = {"kernel_size": Old("ksize", list)}
    row(f"max_pool{_rank}d_with_index", "X", "Out Mask", **_window, **_pool, **_kernel)
    if _rank == 2:
        row("conv2d depthwise_conv2d", "Input Filter", "Output", **_conv)
        _kinds = "conv2d_transpose depthwise_conv2d_transpose"
        row(_kinds, "Input Filter output_size", "Output", **_transposed)
        row("pool2d", "X ksize", ksize=list, **_any_pool)
    else:
        row("conv3d", "Input Filter", "Output", **_conv)
        row("conv3d_transpose", "Input Filter", "Output", **_transposed)
        row("pool3d", **_any_pool, **_kernel)

_PATCHES = dict.fromkeys(["kernel_sizes", "strides", "paddings", "dilations"], list)
row("unfold", "X", "Y", **_PATCHES)
row("fold", "X", "Y", **_PATCHES, output_sizes=list)
_UNPOOL = dict.fromkeys(["ksize", "strides", "paddings"], UNUSED)
_UNPOOL |= {"unpooling_type": Only("max"), "output_size": list}
row("unpool", "X Indices output_size", **_UNPOOL, data_format="NCHW")
row("unpool3d", "X Indices", **_UNPOOL, data_format="NCDHW")
_GRID = {"mode": "bilinear", "padding_mode": "zeros", "align_corners": True}
row("grid_sampler:grid_sample", "X Grid", "Output", **_GRID)
row("pixel_shuffle", upscale_factor=1, data_format="NCHW")
row("pixel_unshuffle", downscale_factor=1, data_format="NCHW")
row("channel_shuffle", groups=int, data_format="NCHW")
rule("shuffle_channel")(
    lambda op: op.emit(
        "channel_shuffle", op.input("X"), groups=op.attr("group", 1), data_format="NCHW"
    )
)

_METHODS = "nearest", "linear", "bilinear", "trilinear", "bicubic"
_INTERP = {"data_format": Old("data_layout", "NCHW"), "out_d": 0, "out_h": 0, "out_w": 0}
_INTERP |= {"interp_method": "bilinear", "align_corners": True, "align_mode": 1}


@rule(" ".join(f"{method}_interp {method}_interp_v2" for method in _METHODS))
def _interp(op: OldOp) -> int:
    inputs = map(op.input, ["X", "OutSize", "SizeTensor*", "Scale"])
    scale = op.attr("scale", []) if op.kind.endswith("_v2") else [op.attr("scale", 0.0)]
    attrs = _attributes(op, _INTERP) | {"scale": scale if any(x > 0 for x in scale) else []}
    return op.emit(op.kind.removesuffix("_v2"), *inputs, **attrs)


# Layers

row("relu sigmoid logsigmoid silu softsign tanh_shrink")
row("relu6", threshold=Only(6))
row("swish", beta=Only(1))
row("hard_swish:hardswish", threshold=Only(6), scale=Only(6), offset=Only(3))
row("hard_sigmoid:hardsigmoid", slope=0.2, offset=0.5)
row("hard_shrink:hardshrink", threshold=0.5)
row("softshrink", threshold=Old("lambda", 0.5))
row("thresholded_relu", threshold=1.0, value=0.0)
row("brelu:hardtanh", t_min=0.0, t_max=24.0)
row("leaky_relu", negative_slope=Old("alpha", 0.02))
row("elu celu", alpha=1.0)
row("selu", scale=1.0507009873554805, alpha=1.6732632423543772)
row("gelu", approximate=False)
row("softplus", beta=1.0, threshold=20.0)
row("mish", **{"lambda": Old("threshold", 20.0)})
row("rrelu", lower=1 / 8, upper=1 / 3, is_test=False)
row("prelu", "X Alpha", mode="all", data_format="NCHW")
row("maxout", groups=int, axis=1)
row("softmax log_softmax", axis=-1)
_MODE = Old("dropout_implementation", "downgrade_in_infer")
_DROPOUT = {"dropout_prob": 0.5, "is_test": False, "seed": UNUSED, "fix_seed": UNUSED}
row("dropout", "X Seed dropout_prob", mode=_MODE, **_DROPOUT)

_LAYOUT = Old("data_layout", "NCHW")
_MODES = {"is_test": False, "use_global_stats": False, "trainable_statistics": False}
_NORM = {"epsilon": 1e-5, "data_format": _LAYOUT}
_KINDS = "batch_norm sync_batch_norm:batch_norm"
row(_KINDS, "X Mean Variance Scale Bias", "Y", momentum=UNUSED, **_NORM, **_MODES)
row("group_norm", "X Scale Bias", "Y", groups=int, **_NORM)
row("layer_norm", "X Scale Bias", "Y", epsilon=1e-5, begin_norm_axis=1)
row("instance_norm", "X Scale Bias", "Y", epsilon=1e-5)
row("spectral_norm", "Weight U V", dim=0, power_iters=1, eps=1e-12)
row("bilinear_tensor_product:bilinear", "X Y Weight Bias")
_LOSS = {"soft_label": False, "use_softmax": True, "ignore_index": -100, "axis": -1}
_KINDS = "softmax_with_cross_entropy:cross_entropy_with_softmax"
row(_KINDS, "Logits Label", "Softmax Loss", numeric_stable_mode=UNUSED, **_LOSS)

_RNN = {"mode": "RNN_TANH", "is_bidirec": False, "num_layers": 1, "dropout_prob": 0.0}


@rule("rnn", "Out State*")
def _rnn(op: OldOp) -> tuple[int, int]:
    op.ignore("input_size", "hidden_size", "seed")
    inputs = map(op.input, ["Input", "PreState*", "WeightList*", "SequenceLength"])
    attrs = _attributes(op, _RNN | {"is_test": False})
    out, _, state = op.emit_many(3, "rnn", *inputs, None, **attrs)
    return out, state


# These say where a table is kept in training, and how it is updated.
_TABLE_ATTRS = """is_sparse is_distributed remote_prefetch grad_inplace trainer_id slot epmap
height_sections table_names table_class entry entry_config"""


def _ids(op: OldOp, slot: str) -> int | None:
    """Before the _v2 forms, ids had a last axis of 1."""
    ids = op.input(slot)
    return ids if op.kind.endswith("_v2") else op.emit("squeeze", ids, op.constant([-1]))


@rule("lookup_table lookup_table_v2")
def _lookup_table(op: OldOp) -> int:
    op.ignore(*_TABLE_ATTRS.split())
    padding_idx = op.attr("padding_idx", -1)
    return op.emit("embedding", _ids(op, "Ids"), op.input("W"), padding_idx=padding_idx)


@rule("one_hot one_hot_v2")
def _one_hot(op: OldOp) -> int:
    op.only(dtype=5, allow_out_of_range=False)  # float32
    return op.emit("one_hot", _ids(op, "X"), op.operand("depth_tensor|depth", int))


# Arithmetic

row("abs sign floor ceil trunc sqrt rsqrt square reciprocal exp expm1 log log2 log10 log1p erf")
row("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh conj real logical_not bitwise_not")
row("atan2", "X1 X2")
row("isnan_v2:isnan isinf_v2:isinf isfinite_v2:isfinite")
row("logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor", "X Y")
row("round", decimals=0)
row("pow", y=Old("factor", 1.0))
row("scale", "X ScaleTensor|scale", scale=1.0, bias=0.0, bias_after_scale=True)
row("clip", "X Min|min Max|max", min=float, max=float)
row("cast", dtype=Old("out_dtype", int), in_dtype=UNUSED)
row("sum:add_n", "X*")
row("where", "Condition X Y")
row("masked_fill", "x mask value", "out")

_BINARY = {x: x for x in ("equal", "not_equal", "less_than", "less_equal", "elementwise_pow")}
_BINARY |= {"greater_than": "greater_than", "greater_equal": "greater_equal"}
_BINARY |= {"elementwise_add": "add", "elementwise_sub": "subtract", "elementwise_mul": "multiply"}
_BINARY |= {"elementwise_div": "divide", "elementwise_floordiv": "floor_divide"}
_BINARY |= {"elementwise_max": "maximum", "elementwise_min": "minimum"}
_BINARY |= {"elementwise_mod": "remainder"}


@rule(" ".join(_BINARY))
def _elementwise(op: OldOp) -> int:
    """The operand of lower rank starts at the other's `axis`. At -1 it is as in NumPy."""
    operands = [op.input("X"), op.input("Y")]
    if (axis := op.attr("axis", -1)) != -1:
        shapes = [op.declared("X").shape, op.declared("Y").shape]
        trailing = abs(len(shapes[0]) - len(shapes[1])) - axis
        if axis >= 0 and trailing > 0:
            lower = len(shapes[0]) > len(shapes[1])
            operands[lower] = op.emit("unsqueeze", operands[lower], op.constant([-1] * trailing))
        elif trailing and shapes[0] != shapes[1]:
            op.refuse("axis", axis)
    return op.emit(_BINARY[op.kind], *operands)


@rule(
    " ".join(
        f"reduce_{x}" for x in ["sum", "mean", "prod", "max", "min", "amax", "amin", "any", "all"]
    )
)
def _reduce(op: OldOp) -> int:
    kind, x = op.kind.removeprefix("reduce_"), op.input("X")
    attrs = _attributes(op, {"keepdim": Old("keep_dim", False), "in_dtype": UNUSED})
    attrs |= _attributes(op, {"dtype": Old("out_dtype", -1)} if kind == "sum" else {})
    op.only(out_dtype=-1)
    is_all = op.attr("reduce_all", False)
    if kind in ("amax", "amin", "any", "all"):
        axis = op.attr("dim", [0])
        return op.emit(kind, x, axis=[] if is_all else axis, **attrs)
    axes, more = op.operand("dim", [0]), {"reduce_all": False} if kind == "prod" else {}
    return op.emit(kind, x, op.constant([]) if is_all else axes, **attrs, **more)


row("mean:mean_all")
rule("arg_max arg_min")(
    lambda op: op.emit(
        op.kind.replace("_", ""),
        op.input("X"),
        op.operand("axis", int),
        **_attributes(op, {"keepdims": False, "flatten": False}),
        dtype=op.dtype("dtype", -1).replace("Undefined", "int64"),
    )
)
row("cumsum", "X axis", axis=-1, flatten=False, exclusive=False, reverse=False)
row("logsumexp", axis=[0], keepdim=False, reduce_all=False)
row("p_norm", porder=2.0, axis=-1, keepdim=False, asvector=False, epsilon=UNUSED)
_NO_CAST = {"in_dtype": UNUSED, "out_dtype": Only(-1)}
row("frobenius_norm", "X dim", dim=[0], keep_dim=False, reduce_all=False, **_NO_CAST)

row("matmul_v2:matmul", "X Y", transpose_x=Old("trans_x", False), transpose_y=Old("trans_y", False))
row("mul:matmul_with_flatten", "X Y", x_num_col_dims=1, y_num_col_dims=1)
row("bmm dot cos_sim", "X Y")
row("addmm", "Input X Y", alpha=Old("Alpha", 1.0), beta=Old("Beta", 1.0))
row("einsum", "Operands*", equation=str)
row("eigvalsh", "X", "Eigenvalues", uplo=Old("UPLO", "L"))


@rule("matmul")
def _matmul(op: OldOp) -> int:
    op.only(head_number=1)
    attrs = {f"transpose_{x.lower()}": op.attr(f"transpose_{x}", False) for x in "XY"}
    product = op.emit("matmul", op.input("X"), op.input("Y"), **attrs)
    if (alpha := op.attr("alpha", 1.0)) == 1:
        return product
    return op.emit("scale", product, op.constant(alpha), bias=0.0, bias_after_scale=True)


# Movement

row("assign share_data:assign")
row("reshape reshape2:reshape", "X ShapeTensor*|Shape|shape", shape=[])
row("transpose transpose2:transpose", perm=Old("axis", list))
row("squeeze squeeze2:squeeze", "X axes", axes=[])
row("unsqueeze unsqueeze2:unsqueeze", "X AxesTensorList*|AxesTensor|axes", axes=[])
row("flatten_contiguous_range:flatten", start_axis=1, stop_axis=1)
row("concat", "X* AxisTensor|axis", axis=0)
row("stack", "X*", "Y", axis=0)
row("unstack", "X", "Y*", axis=0, num=0)
row("unbind", "X", "Out*", axis=0)
row("broadcast_tensors meshgrid", "X*", "Out*")
row("expand_v2:expand", "X Shape|expand_shapes_tensor*|shape", shape=[])
row("expand:tile", "X ExpandTimes|expand_times_tensor*|expand_times", expand_times=[])
row("tile", "X RepeatTimes|repeat_times_tensor*|repeat_times", repeat_times=[])
row("repeat_interleave", repeats=Old("Repeats", int), axis=Old("dim", 0), output_size=UNUSED)
row("flip reverse:flip", axis=list)
row("roll", "X ShiftsTensor|shifts", shifts=[], axis=[])
row("pad", "X pad_value", paddings=list, pad_value=0.0)
_PAD = {"mode": "constant", "pad_value": Old("value", 0.0), "data_format": "NCDHW"}
row("pad3d", "X Paddings|paddings", paddings=list, **_PAD)
rule("tril_triu")(
    lambda op: op.emit(
        "tril" if op.attr("lower", False) else "triu",
        op.input("X"),
        diagonal=op.attr("diagonal", 0),
    )
)


@rule("flatten flatten2")
def _flatten_to_matrix(op: OldOp) -> int:
    if (axis := op.attr("axis", 1)) < 0:
        op.refuse("axis", axis)
    x = op.emit("unsqueeze", op.input("X"), op.constant([0, -1]))  # so that neither side is empty
    x = op.emit("flatten", x, start_axis=axis + 1, stop_axis=-1)
    return op.emit("flatten", x, start_axis=0, stop_axis=axis)


@rule("expand_as_v2")
def _expand_as(op: OldOp) -> int:
    x, y, shape = op.input("X"), op.input("Y"), op.operand("target_shape", [])
    return op.emit("expand_as", x, y) if y else op.emit("expand", x, shape)


@rule("split", "Out*")
def _split(op: OldOp) -> int:
    x, axis = op.input("X"), op.operand("AxisTensor|axis", 0)
    sections, num = op.operand("SectionsTensorList*|sections", []), op.attr("num", 0)
    if num > 0:
        return op.emit("split_with_num", x, axis, num=num)
    return op.emit("split", x, sections, axis)


# Indexing

_BOUNDS = [f"{x}Tensor|{x}TensorList*|{x.lower()}" for x in ("Starts", "Ends", "Strides")]
_SLICE = {"axes": list, "starts": [], "ends": [], "decrease_axis": [], "infer_flags": UNUSED}
row("slice", f"Input {_BOUNDS[0]} {_BOUNDS[1]}", **_SLICE)
row("gather", "X Index Axis|axis", axis=0, overwrite=UNUSED)
row("gather_nd index_sample", "X Index")
row("index_select", "X Index", axis=Old("dim", 0))
row("scatter", "X Ids Updates", overwrite=True)
row("scatter_nd_add", "X Index Updates")
_PUT = {"axis": Old("Axis", int), "reduce": Old("Reduce", "assign")}
row("put_along_axis", "Input Index Value", "Result", include_self=Old("Include_self", True), **_PUT)
row("where_index:nonzero", "Condition")
row("masked_select", "X Mask", "Y")
row("top_k:topk top_k_v2:topk", "X K|k", "Out Indices", k=1, axis=-1, largest=True, sorted=UNUSED)
row("argsort", "X", "Out Indices", axis=-1, descending=False, stable=UNUSED)
row("take_along_axis", "Input Index", "Result", axis=Old("Axis", int))


def _python_bounds(op: OldOp, sources: list[str]) -> list[int]:
    """Paddle 2 saves x[::-1] with an end of -1, which for a negative step is before the start."""
    starts, ends, steps = (op.operand(each, []) for each in sources)
    if op.version < 3_000_000:
        ends = op.vector(ends)
        is_last = op.emit("equal", ends, op.constant(-1))
        is_backward = op.emit("less_than", op.vector(steps), op.constant(0))
        backward_ends = op.emit("where", is_last, op.constant(-(2**31)), ends)
        ends = op.emit("where", is_backward, backward_ends, ends)
    return [starts, ends, steps]


@rule("strided_slice")
def _strided_slice(op: OldOp) -> int:
    op.ignore("infer_flags")
    bounds = _python_bounds(op, _BOUNDS)
    x = op.emit("strided_slice", op.input("Input"), *bounds, axes=op.attr("axes", list))
    dropped = op.attr("decrease_axis", [])
    return op.emit("squeeze", x, op.constant(dropped)) if dropped else x


def _values(op: OldOp) -> list[Any]:
    """Before 2.5, there was an attribute for each dtype."""
    prefixes = "", "bool_", "fp16_", "fp32_", "fp64_", "int32_", "int64_"
    return [x for prefix in prefixes for x in op.attr(f"{prefix}values", [])]


@rule("set_value")
def _set_value(op: OldOp) -> int:
    op.ignore("dtype")  # it is the input's
    x, value, values, shape = (
        op.input("Input"),
        op.input("ValueTensor"),
        _values(op),
        op.attr("shape", []),
    )
    bounds = _python_bounds(
        op, [f"{k}TensorList*|{k.lower()}" for k in ("Starts", "Ends", "Steps")]
    )
    attrs = _attributes(op, {"axes": list, "decrease_axes": [], "none_axes": []})
    if value:
        return op.emit("set_value_with_tensor", x, value, *bounds, **attrs)
    return op.emit("set_value", x, *bounds, **attrs, shape=shape, values=values)


# Creation

row("shape size:numel", "Input")
row("fill_any_like:full_like", "X value", value=0.0, dtype=-1)
row("linspace", "Start Stop Num", dtype=int)
row("eye", "num_rows num_columns", num_rows=int, num_columns=-1, dtype=5)
rule("fill_zeros_like")(
    lambda op: op.emit("full_like", op.input("X"), op.constant(0.0), dtype="Undefined")
)
rule("assign_value")(
    lambda op: op.emit(
        "assign_value", values=_values(op), **_attributes(op, {"shape": list, "dtype": int})
    )
)
rule("range")(
    lambda op: op.emit(
        "arange", *map(op.input, ["Start", "End", "Step"]), dtype=op.declared("Start").dtype.name
    )
)


def _fill_value(op: OldOp) -> Any:
    """`value` is a float32, so Paddle also writes the number out in full."""
    value, spelled = op.attr("value", 0.0), op.attr("str_value", "")
    try:
        return int(spelled) if spelled.lstrip("-").isdecimal() else float(spelled or value)
    except ValueError:
        return op.refuse("str_value", spelled)


@rule("fill_constant")
def _fill_constant(op: OldOp) -> int:
    dtype, shape = op.dtype("dtype", 5), op.operand("ShapeTensor|ShapeTensorList*|shape", [])
    number = op.emit("full", shape=[], value=_fill_value(op), dtype=dtype)
    return op.emit("full_with_tensor", op.input("ValueTensor") or number, shape, dtype=dtype)


@rule("fill_constant_batch_size_like")
def _fill_constant_batch_size_like(op: OldOp) -> int:
    attrs = _attributes(op, {"shape": list, "dtype": 5, "input_dim_idx": 0, "output_dim_idx": 0})
    return op.emit("full_batch_size_like", op.input("Input"), value=_fill_value(op), **attrs)
