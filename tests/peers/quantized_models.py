"""Float models as ONNX files, and onnxruntime's quantizers for them."""

import logging

import numpy as np

from tests.peers.onnx_files import model_of
from tests.support import randn


def session(path, *, fuses=True):
    """With `fuses`, onnxruntime runs QDQ patterns in integers, and otherwise in float32.

    Without VNNI, its products of uint8 and int8 saturate in 16 bits unless it is told not to.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not fuses:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def resnet(state, blocks):
    """A ResNet of basic blocks, from tensors with timm's names. Batch norm is folded."""
    lines, weights = [], {"fc_w": state["fc.weight"], "fc_b": state["fc.bias"]}

    def conv(x, name, norm, stride):
        gain = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + np.float32(1e-5))
        y, w = name.replace(".", "_"), state[f"{name}.weight"]
        weights[f"{y}_w"] = w * gain[:, None, None, None]
        weights[f"{y}_b"] = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * gain
        attrs = f"strides={[stride] * 2}, pads={[w.shape[2] // 2] * 4}"
        lines.append(f"{y} = Conv<{attrs}>({x}, {y}_w, {y}_b)")
        return y

    def node(kind, *inputs):
        lines.append(f"v{len(lines)} = {kind}({', '.join(inputs)})")
        return f"v{len(lines) - 1}"

    x = node("Relu", conv("x", "conv1", "bn1", 2))
    x = node("MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>", x)
    for name in blocks:
        stride = 2 if f"{name}.downsample.0.weight" in state else 1
        y = node("Relu", conv(x, f"{name}.conv1", f"{name}.bn1", stride))
        y = conv(y, f"{name}.conv2", f"{name}.bn2", 1)
        x = conv(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if stride == 2 else x
        x = node("Relu", node("Add", y, x))
    x = node("Flatten", node("GlobalAveragePool", x))
    lines.append(f"y = Gemm<transB=1>({x}, fc_w, fc_b)")
    header = "resnet (float[batch, 3, height, width] x) => (float[batch, classes] y)"
    return model_of(header + "{" + "\n".join(lines) + "}", **weights)


def tiny_resnet():
    shapes = {
        ("conv1", "bn1"): (8, 3, 7, 7),
        ("block.conv1", "block.bn1"): (16, 8, 3, 3),
        ("block.conv2", "block.bn2"): (16, 16, 3, 3),
        ("block.downsample.0", "block.downsample.1"): (16, 8, 1, 1),
    }
    state = {"fc.weight": randn(10, 16), "fc.bias": randn(10)}
    for (name, norm), shape in shapes.items():
        state[f"{name}.weight"] = randn(*shape) / np.float32(np.prod(shape[1:]) ** 0.5)
        for k, part in enumerate(["weight", "bias", "running_mean", "running_var"]):
            state[f"{norm}.{part}"] = randn(shape[0], seed=k) / 8 + (k in (0, 3))
    return resnet(state, ["block"])


def tiny_decoder():
    """An embedding and an MLP. 72 terms leave a tail of 8 in blocks of 32."""
    graph = """decoder (int64[batch, tokens] ids) => (float[batch, tokens, 200] y) {
        x = Gather(table, ids)
        up = MatMul(x, w_up)
        on = Sigmoid(up)
        hidden = Mul(on, up)
        y = MatMul(hidden, w_down)
    }"""
    shapes = {"table": (200, 64), "w_up": (64, 72), "w_down": (72, 200)}
    weights = {name: randn(*shape, seed=k) / 4 for k, (name, shape) in enumerate(shapes.items())}
    return model_of(graph, opset=21, **weights)


def quantized_statically(source, target, batches, **options):
    from onnxruntime import quantization

    class Batches(quantization.CalibrationDataReader):
        remaining = iter(batches)

        def get_next(self):
            return next(self.remaining, None)

    quantization.quantize_static(source, target, Batches(), **options)
    return target


def with_packed_weights(source, target, **options):
    from onnxruntime.quantization import matmul_nbits_quantizer

    matmul_nbits_quantizer.logger.setLevel(logging.WARNING)
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(str(source), block_size=32, **options)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target), use_external_data_format=True)
    return target


def cut_at_codes(path, feed, folder):
    """A model whose quantizers each end in an output, and whose next nodes read an input instead.

    One flipped step grows through the later layers, until two sound runtimes differ by percents.
    Given onnxruntime's codes at each cut, every layer can be held to a rounding error. This returns
    the model's path, its inputs, and onnxruntime's outputs by name.
    """
    import onnx
    from onnx.helper import make_empty_tensor_value_info, make_tensor_value_info

    model, cut = onnx.load(path), folder / "cut.onnx"
    graph = model.graph
    # Of DynamicQuantizeLinear, the zero point is rounded too.
    quantizers = [x for x in graph.node if x.op_type in ("QuantizeLinear", "DynamicQuantizeLinear")]
    names = [name for node in quantizers for name in node.output[::2]]
    graph.output.extend(map(make_empty_tensor_value_info, names))
    results = session(model.SerializeToString()).run(None, feed)
    expected = dict(zip([x.name for x in graph.output], results, strict=True))
    del graph.output[-len(names) :]
    for name, x in zip(names, results[-len(names) :], strict=True):
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        graph.output.append(make_tensor_value_info(name, code, x.shape))
        graph.input.append(make_tensor_value_info(f"{name}.given", code, x.shape))
    for node in graph.node:
        node.input[:] = [f"{name}.given" if name in names else name for name in node.input]
    onnx.save(model, cut)
    return cut, feed | {f"{name}.given": expected[name] for name in names}, expected
