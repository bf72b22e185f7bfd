"""The real libraries' ways to quantise a model, and round-to-nearest and GPTQ by hand."""

import copy

import torch
from torch import nn


def torchao(name, *arguments, **settings):
    def quantise(model, x):
        from torchao import quantization
        from torchao.prototype import mx_formats
        from torchao.quantization.quantize_.common import KernelPreference

        if name == "MX":
            config = mx_formats.MXDynamicActivationMXWeightConfig(
                kernel_preference=KernelPreference.EMULATED, **settings
            )
        else:
            given = [quantization.PerGroup(a) if isinstance(a, int) else a for a in arguments]
            named = {
                key: quantization.MappingType.ASYMMETRIC if value == "asymmetric" else value
                for key, value in settings.items()
            }
            config = getattr(quantization, f"{name}Config")(*given, **named)
        quantization.quantize_(model, config)
        return model

    return quantise


def quanto(weights, activations=None):
    def quantise(model, x):
        from optimum import quanto

        quanto.quantize(model, weights=weights, activations=activations)
        if activations:
            with quanto.Calibration():
                model(x)
        quanto.freeze(model)
        return model

    return quantise


def bitsandbytes(kind, **settings):
    def quantise(model, x):
        import bitsandbytes

        for name, old in list(model.named_modules()):
            if type(old) is nn.Linear:
                layer = getattr(bitsandbytes.nn, kind)(
                    old.in_features, old.out_features, old.bias is not None, **settings
                )
                layer.to(old.weight.dtype).load_state_dict(old.state_dict())
                model.set_submodule(name, layer.to("cpu"))
        return model.eval()

    return quantise


def dynamic(per_channel):
    def quantise(model, x):
        from torch.ao import quantization

        config = quantization.default_dynamic_qconfig
        config = quantization.per_channel_dynamic_qconfig if per_channel else config
        return quantization.quantize_dynamic(model, {nn.Linear: config})

    return quantise


QUANTISERS = {
    "torchao int8": torchao("Int8WeightOnly"),
    "torchao int8, dynamic": torchao("Int8DynamicActivationInt8Weight"),
    "torchao int4": torchao("IntxWeightOnly", torch.int4, 32),
    "torchao int4, zero points": torchao(
        "IntxWeightOnly", torch.int4, 32, mapping_type="asymmetric"
    ),
    "torchao int4, dynamic": torchao("Int8DynamicActivationIntxWeight", torch.int4, 32),
    "torchao float8": torchao("Float8WeightOnly"),
    "quanto int8": quanto("qint8"),
    "quanto int4": quanto("qint4"),
    "quanto float8": quanto("qfloat8"),
    "quanto int8, static": quanto("qint8", "qint8"),
    "bitsandbytes nf4": bitsandbytes("Linear4bit", quant_type="nf4"),
    "bitsandbytes fp4": bitsandbytes("Linear4bit", quant_type="fp4", compress_statistics=False),
    "bitsandbytes int8": bitsandbytes("Linear8bitLt", has_fp16_weights=False),
    "torch.ao dynamic": dynamic(per_channel=False),
    "torch.ao dynamic, per channel": dynamic(per_channel=True),
}


def quantised(model, x, quantiser):
    return (QUANTISERS[quantiser] if isinstance(quantiser, str) else quantiser)(
        copy.deepcopy(model), x
    )


def rounded(weight, bits=4, group=32, to_code=torch.round):
    """Round to nearest, by hand, with a zero point for each group."""
    groups = weight.detach().reshape(-1, group)
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    scale = (high - low) / (2**bits - 1)
    return (to_code((groups - low) / scale) * scale + low).view_as(weight)


def gptq(weight, inputs, bits=4, group=32):
    """Round column by column, and pass each error on to the columns that are left."""
    weight = weight.detach().clone()
    hessian = inputs.T @ inputs
    hessian += 0.01 * hessian.diagonal().mean() * torch.eye(len(hessian))
    inverse = torch.linalg.cholesky(torch.linalg.inv(hessian.double()), upper=True).float()
    for column in range(weight.shape[1]):
        if column % group == 0:
            low, high = weight[:, column : column + group].aminmax(dim=1)
            scale = (high - low) / (2**bits - 1)
        on_grid = ((weight[:, column] - low) / scale).round().clamp(0, 2**bits - 1) * scale + low
        error = (weight[:, column] - on_grid) / inverse[column, column]
        weight[:, column:] -= error[:, None] * inverse[column, column:]
    return weight


class _Batches(list):
    def get_next(self):
        return self.pop() if self else None


def quantised_file(source, feeds, form):
    """An ONNX file beside `source`, from ONNX Runtime's own quantisers."""
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    path, (kind, _, variant) = source.with_stem("small"), form.partition(", ")
    # Without VNNI, x86 kernels saturate on the full range.
    settings = {"per_channel": variant == "per channel", "reduce_range": True}
    if kind == "dynamic":
        quantization.quantize_dynamic(source, path, **settings)
    elif kind == "MatMulNBits":
        stored = quantization.QuantFormat["QDQ" if variant == "QDQ" else "QOperator"]
        quantiser = MatMulNBitsQuantizer(
            str(source),
            block_size=32,
            is_symmetric=variant == "symmetric",
            accuracy_level=4 if variant == "int8 inputs" else None,
            quant_format=stored,
        )
        quantiser.process()
        quantiser.model.save_model_to_file(str(path))
    else:
        batches = _Batches([{name: tensor.numpy() for name, tensor in feeds.items()}])
        quantization.quantize_static(
            source, path, batches, quantization.QuantFormat[kind], **settings
        )
    return path
