"""Small ONNX files from text. Exporting takes seconds; parsing does not."""

import onnx
import onnx.parser
import torch


def write(folder, text, name="model.onnx", weights=None, opset=20, **saving):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "local" : 1]>'
    model = onnx.parser.parse_model(header + text)
    for key, tensor in (weights or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(tensor.detach().numpy(), key))
    for node in model.graph.node:
        node.name = node.name or f"node_{node.output[0]}"
    onnx.save_model(model, folder / name, **saving)
    return folder / name


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def every_op_shadowed(report):
    return report.verdict == "identical" or "every op has a float64 shadow" in str(report.to_dict())
