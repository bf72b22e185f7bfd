"""The places where an ONNX graph quantises, each with the float nodes that it stands for."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import onnx
from onnx import NodeProto

from closecall.backends.quantised.onnx_files.index import Index, attributes, operand
from closecall.backends.quantised.onnx_files.weights import (
    DYNAMIC,
    Weight,
    activation_grid,
    linear_weight,
    n_bits_weight,
)
from closecall.quantisation.grid import Grid

_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear")
# The accuracy level at which MatMulNBits quantises its input, in the blocks of its weight.
_INT8_LEVEL = 4


@dataclass(frozen=True, kw_only=True)
class Site:
    # The node whose name and place it takes.
    node: NodeProto
    # The float values that go in and come out. Without an input, it is only a stored tensor.
    input: str | None
    output: str
    # What it computes between the two, from `input`, the weight and stored values.
    op: NodeProto | None = None
    weight: Weight | None = None
    inputs: Grid | None = None
    outputs: Grid | None = None
    # The nodes of the float graph that take the place of those which make the same values.
    in_floats: tuple[NodeProto, ...] = ()

    @property
    def limits(self) -> tuple[float, float | None] | None:
        """A quantiser whose range starts at zero does the work of a ReLU, which is then removed."""
        grid = self.outputs
        if grid is None or grid.scale is None or grid.offset is None:
            return None
        low, high = (float(c * grid.scale + grid.offset) for c in (grid.codes.low, grid.codes.high))
        if abs(low) > float(grid.scale) / 2:
            return None
        return 0.0, 6.0 if abs(high - 6) < float(grid.scale) / 100 else None


def find_sites(index: Index) -> list[Site]:
    """In the order of the graph. What matches no pattern is left out."""
    patterns = {
        "DequantizeLinear": _dequantised,
        "MatMulInteger": _dynamic,
        "ConvInteger": _dynamic,
        "DynamicQuantizeMatMul": _fused_dynamic,
        "MatMulIntegerToFloat": _fused_dynamic,
        "MatMulNBits": _n_bits,
    }
    nodes = index.proto.graph.node
    found = [s for n in nodes if n.op_type in patterns for s in patterns[n.op_type](index, n)]
    order = {name: at for at, node in enumerate(nodes) for name in node.output}
    return sorted(_with_output_grids(index, found), key=lambda site: order[site.output])


def like(
    node: NodeProto, op: str, inputs: list[str], output: str, *, whole: bool = False
) -> NodeProto:
    """A node with the name and the place of `node`; if `whole`, with its attributes too."""
    made = onnx.helper.make_node(op, inputs, [output], node.name)
    made.metadata_props.extend(node.metadata_props)
    made.attribute.extend(node.attribute if whole else ())
    return made


def _dequantised(index: Index, node: NodeProto) -> Iterator[Site]:
    source, scale, zero, (output,) = node.input[0], node.input[1], operand(node, 2), node.output
    quantiser = index.made_by(source, *_QUANTISERS)
    if quantiser and quantiser.input[0] not in index.stored:
        if grid := activation_grid(index, quantiser):
            yield Site(node=quantiser, input=quantiser.input[0], output=output, outputs=grid)
        return
    if not index.all_stored((scale, zero)):
        return
    settings = attributes(node)
    layout = settings.get("axis", 1), settings.get("block_size", 0)
    if (lookup := index.made_by(source, "Gather")) and lookup.input[0] in index.stored:
        if not any(length > 1 for length in index.stored[scale].dims):
            weight = linear_weight(index, (lookup.input[0], scale, zero), 0, transposed=False)
            op = like(lookup, "Gather", [weight.name, lookup.input[1]], output, whole=True)
            yield _computed(op, weight, op.input[1])
        return
    if quantiser and list(quantiser.input[1:]) != list(node.input[1:]):
        same = (index.stored.get(a) is not None and index.tensor(a).equal(index.tensor(b))
                for a, b in zip(quantiser.input[1:], node.input[1:], strict=False))  # fmt: skip
        if not all(same):
            return
    if (held := quantiser.input[0] if quantiser else source) not in index.stored:
        return
    if not index.stored[held].dims:
        yield Site(node=node, input=None, output=output, in_floats=(_number(index, node, held),))
        return
    reader = index.only_reader(output, "MatMul", "Gemm", "Conv")
    reader = reader if reader and reader.input[1] == output else None
    by_columns = bool(reader and reader.op_type != "Conv" and not attributes(reader).get("transB"))
    transposed = by_columns and len(index.stored[held].dims) == 2
    weight = linear_weight(index, (held, scale, zero), *layout, transposed=transposed)
    if reader is None:
        passed_on = (like(node, "Identity", [weight.name], output),) * (weight.name != output)
        yield Site(node=node, input=None, output=output, weight=weight, in_floats=passed_on)
    else:
        inputs = [reader.input[0], weight.name, *reader.input[2:]]
        op = like(reader, reader.op_type, inputs, reader.output[0], whole=True)
        # With a float input, ONNX Runtime makes this a MatMulNBits that quantises the input.
        fused = reader.op_type != "Conv" and not index.made_by(op.input[0], "DequantizeLinear")
        yield _computed(op, weight, op.input[0], _int8_blocks(layout[1]) if fused else None)


def _number(index: Index, node: NodeProto, held: str) -> NodeProto:
    """A single number has a grid of its own, which holds it to float precision."""
    scale, zero = node.input[1], operand(node, 2)
    value = index.tensor(held)
    if index.dtype(held) != index.dtype(scale):
        value = (value - (index.tensor(zero) if zero else 0)) * index.tensor(scale)
    tensor = onnx.numpy_helper.from_array(value.reshape(()).numpy().astype(index.dtype(scale)))
    return onnx.helper.make_node("Constant", [], list(node.output), value=tensor)


def _computed(op: NodeProto, weight: Weight, input: str, inputs: Grid | None = None) -> Site:
    output = op.output[0]
    return Site(
        node=op, input=input, output=output, op=op, weight=weight, inputs=inputs, in_floats=(op,)
    )


def _dynamic(index: Index, node: NodeProto) -> Iterator[Site]:
    """Mul(Cast(MatMulInteger(codes, weight, zero, its zero)), Mul(scale, its scale))."""
    quantiser = index.made_by(node.input[0], "DynamicQuantizeLinear")
    cast = index.only_reader(node.output[0], "Cast")
    product = cast and index.only_reader(cast.output[0], "Mul")
    if not (quantiser and product):
        return
    scales = next(filter(None, (index.made_by(name, "Mul") for name in product.input)), None)
    own = [name for name in (scales.input if scales else ()) if name in index.stored]
    names = node.input[1], own[0] if own else "", operand(node, 3)
    if own and index.all_stored(names):
        is_matmul = node.op_type == "MatMulInteger"
        weight = _dynamic_weight(index, names, is_matmul)
        inputs, kind = [quantiser.input[0], weight.name], "MatMul" if is_matmul else "Conv"
        op = like(node, kind, inputs, product.output[0], whole=True)
        yield _computed(op, weight, inputs[0], DYNAMIC)


def _dynamic_weight(index: Index, names: tuple[str, str, str], is_matmul: bool) -> Weight:
    transposed = is_matmul and len(index.stored[names[0]].dims) == 2
    return linear_weight(index, names, -1 if is_matmul else 0, transposed=transposed)


def _fused_dynamic(index: Index, node: NodeProto) -> Iterator[Site]:
    input, places = node.input[0], (1, 2, 3, 4)
    if node.op_type == "MatMulIntegerToFloat":
        quantiser = index.made_by(input, "DynamicQuantizeLinear")
        input, places = quantiser.input[0] if quantiser else "", (1, 3, 5, 6)
    held, scale, zero, bias = (operand(node, place) for place in places)
    if input and index.all_stored((held, scale, zero, bias)):
        weight = _dynamic_weight(index, (held, scale, zero), True)
        yield _with_bias(node, input, weight, bias, DYNAMIC)


def _n_bits(index: Index, node: NodeProto) -> Iterator[Site]:
    settings = attributes(node)
    # The fifth input reorders the columns.
    if index.all_stored(node.input[1:]) and not operand(node, 4):
        quantises = settings.get("accuracy_level") == _INT8_LEVEL
        inputs = _int8_blocks(settings["block_size"]) if quantises else None
        yield _with_bias(node, node.input[0], n_bits_weight(index, node), operand(node, 5), inputs)


def _int8_blocks(size: int) -> Grid:
    return Grid(DYNAMIC.codes, (1, size))


def _with_bias(node: NodeProto, input: str, weight: Weight, bias: str, grid: Grid | None) -> Site:
    (output,) = node.output
    product = like(node, "MatMul", [input, weight.name], f"{output} unbiased" if bias else output)
    nodes = (product, like(node, "Add", [product.output[0], bias], output)) if bias else (product,)
    site = _computed(product, weight, input, grid)
    return dataclasses.replace(site, output=output, in_floats=nodes)


def _with_output_grids(index: Index, sites: list[Site]) -> Iterator[Site]:
    """An op and the quantiser after it are one site, since the runtime fuses the two."""
    grids = {
        site.input: site
        for site in sites
        if site.outputs and site.input and index.only_reader(site.input, *_QUANTISERS)
        if len(index.readers[site.node.output[0]]) == 1
    }
    fused = {site.output: grids[site.output] for site in sites if site.op and site.output in grids}
    for site in sites:
        if after := fused.get(site.output):
            yield dataclasses.replace(site, output=after.output, outputs=after.outputs)
        elif not (site.outputs and site.input in fused):
            yield site
