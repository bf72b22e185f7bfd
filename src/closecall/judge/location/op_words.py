"""Ops and their arguments, in the words that a user writes them in."""

import re
from collections import Counter
from collections.abc import Iterable

from closecall.types.graph import Node

# The dispatcher passes these enums as integers: a part of the op's name, the argument, its values.
_ENUMS = (
    ("", "reduction", ("none", "mean", "sum")),
    ("grid_sampler", "interpolation_mode", ("bilinear", "nearest", "bicubic")),
    ("grid_sampler", "padding_mode", ("zeros", "border", "reflection")),
    ("embedding_bag", "mode", ("sum", "mean", "max")),
    ("_fft_", "normalization", ("unscaled", "1/sqrt(n)", "1/n")),
)
# Arguments that differ between a whole and its slices.
SIZES = ("size", "shape", "input_sizes", "input_size", "N", "C", "HxW")
_KERNEL_WORDS = re.compile(r"^_+|^_*(native|mkldnn|cudnn|unsafe)_|_(forward|with_indices|data)$|_$")
_ALIASES = {
    "constant_pad_nd": "pad",
    "_safe_softmax": "softmax",
    "_to_copy": "to",
    "convert_element_type": "to",
    "integer_pow": "pow",
    "onnx.MatMul": "mm",
}
_ONE_WORD_IN_ONNX = re.compile(r"onnx\.([A-Z][a-z]+)")


def op_name(op: str) -> str:
    """`aten.native_layer_norm` is `layer_norm`; `jax.mul` and `onnx.Mul` are `mul`."""
    if word := _ONE_WORD_IN_ONNX.fullmatch(op):
        return word[1].lower()
    name = op.removeprefix("aten.").removeprefix("tl.").removeprefix("jax.")
    if name.startswith("_scaled_dot_product"):
        return "sdpa" + "_backward" * name.endswith("backward")
    return _ALIASES.get(name) or _KERNEL_WORDS.sub("", name)


def is_elementwise(op: str) -> bool:
    """Of the ops with several operands, the common ones that keep positions apart."""
    return op_name(op) in ("add", "sub", "mul", "div", "pow", "where", "masked_fill", "addcmul")


def same_library(first: Node, second: Node) -> bool:
    """Libraries have other names for one op, and pass its numbers in other ways."""
    return first.op.partition(".")[0] == second.op.partition(".")[0]


def setting_name(name: str) -> str:
    return "the scalar" if name in ("other", "self") else name


def setting_value(op: str, name: str, value: object) -> str:
    for part, argument, names in _ENUMS:
        if argument == name and part in op and type(value) is int and 0 <= value < len(names):
            return names[value]
    return str(list(value)) if isinstance(value, tuple) else repr(value)


def differing_settings(reference: Node, candidate: Node) -> list[tuple[str, object, object]]:
    """The name of each, the reference's value and the candidate's."""

    def harmless(name: str, value: object) -> bool:
        if type(value) is not int:
            # One query that follows its keys needs no causal mask.
            return name in SIZES or (name == "is_causal" and candidate.shape != reference.shape)
        # An axis can be counted from either end.
        same_axis = name == "dim" and other[name] in (
            value - len(candidate.shape),
            value + len(candidate.shape),
        )
        is_enum = setting_value(candidate.op, name, value) != repr(value)
        return name in SIZES or same_axis or (candidate.shape != reference.shape and not is_enum)

    other = dict(reference.settings)
    return [
        (name, other[name], value)
        for name, value in candidate.settings
        if name in other and repr(other[name]) != repr(value) and other[name] != value
        if not harmless(name, value)
    ]


def op_list(nodes: Iterable[Node]) -> str:
    """Each op once, in the order of its first run: "mul(0.5), tanh (6 times)"."""
    counts = Counter(map(with_scalar, nodes))
    return ", ".join(op if n == 1 else f"{op} ({n:,} times)" for op, n in counts.items())


def number(value: object) -> str:
    return f"{value:.7g}" if isinstance(value, float) else repr(value)


def with_scalar(node: Node) -> str:
    settings = dict(node.settings)
    scalar = settings.get("other", settings.get("exponent"))
    return op_name(node.op) + ("" if scalar is None else f"({number(scalar)})")
