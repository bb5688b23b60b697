"""Writes one residual network, of any depth and width, in Paddle's format and in ONNX.

A block is x + relu(reshape(x @ w, shape)). Its shape is cast from a weight, so that tracing has
to compute it on the host.
"""

import json
import struct

import numpy as np

NODES_PER_BLOCK = 5


def weights_of(blocks, width, seed=0):
    rng = np.random.default_rng(seed)
    return [
        rng.standard_normal((width, width), np.float32) / (width * blocks) for _ in range(blocks)
    ]


def expected(weights, x):
    x = x.astype(np.float64)
    for weight in weights:
        x = x + np.maximum(x @ weight, 0)
    return x


def _varint(number):
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length(), 7)]
    return bytes([*(each | 0x80 for each in groups[:-1]), groups[-1]])


def _record(array):
    described = b"\x08\x05" + b"".join(b"\x10" + _varint(size) for size in array.shape)
    return struct.pack("<IQII", 0, 0, 0, len(described)) + described + array.tobytes()


def write_paddle(folder, weights):
    ops, width, parameters = [], len(weights[0]), {}

    def result(shape, dtype="f32"):
        tensor = {"#": "0.t_dtensor", "D": [{"#": f"0.t_{dtype}"}, list(shape)]}
        return {"%": len(ops) + 1, "TT": tensor}

    def parameter(array):
        parameters[name := f"w{len(parameters):06}"] = array
        ops.append({"#": "p", "A": [0, 1, 1, name], "O": result(array.shape)})
        return len(ops)

    def op(kind, *inputs, gives=((-1, width),), **attrs):
        spelled = [{"N": name, "AT": {"#": tag, "D": x}} for name, (tag, x) in attrs.items()]
        operands = [{"%": each} for each in inputs]
        ops.append({"#": f"1.{kind}", "A": spelled, "I": operands, "O": [result(*gives)]})
        return len(ops)

    x, no = op("data", name=("0.a_str", "x")), ("0.a_bool", False)
    for weight in weights:
        sizes = parameter(np.float32([-1, width]))
        shape = op("cast", sizes, gives=((2,), "i64"), dtype=("1.a_dtype", "int64"))
        product = op("matmul", x, parameter(weight), transpose_x=no, transpose_y=no)
        x = op("add", x, op("relu", op("reshape", product, shape)))
    op("fetch", x, name=("0.a_str", "y"), col=("0.a_i32", 0))
    program = {"regions": [{"blocks": [{"ops": ops}]}]}
    path = folder / "net.json"
    path.write_text(json.dumps({"base_code": {"magic": "pir", "version": 4}, "program": program}))
    path.with_suffix(".pdiparams").write_bytes(b"".join(map(_record, parameters.values())))
    return path


def write_onnx(folder, weights):
    from onnx import TensorProto, helper, numpy_helper

    nodes, tensors, width = [], [], len(weights[0])

    def parameter(array):
        tensors.append(numpy_helper.from_array(array, f"w{len(tensors)}"))
        return tensors[-1].name

    def op(kind, *inputs, **attrs):
        nodes.append(helper.make_node(kind, inputs, [name := f"v{len(nodes)}"], **attrs))
        return name

    x = "x"
    for weight in weights:
        shape = op("Cast", parameter(np.float32([-1, width])), to=TensorProto.INT64)
        x = op("Add", x, op("Relu", op("Reshape", op("MatMul", x, parameter(weight)), shape)))
    ends = ([helper.make_tensor_value_info(x, TensorProto.FLOAT, ["n", width])] for x in ("x", x))
    graph = helper.make_graph(nodes, "net", *ends, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    (path := folder / "net.onnx").write_bytes(model.SerializeToString())
    return path


WRITERS = {"paddle": write_paddle, "onnx": write_onnx}
