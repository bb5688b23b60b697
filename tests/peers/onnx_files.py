"""Small ONNX files for tests, written in ONNX's text syntax."""

import numpy as np

from placeops import load, to_numpy


def model_of(graph, opset=18, **weights):
    import onnx

    imports = f'["" : {opset}, "local" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}>\n{graph}")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def saved(folder, model):
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def outputs_of(path, *inputs, place="cpu"):
    return [to_numpy(x) for x in load(path).run(inputs, place=place).values()]
