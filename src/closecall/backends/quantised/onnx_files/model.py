"""A quantised ONNX file. Its float form is another file, and extra outputs show its calls."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
from torch import Tensor

from closecall.backends.job import Job
from closecall.backends.onnx import sessions
from closecall.backends.onnx.file import OnnxFile
from closecall.backends.onnx.graph import Step, load_graph, place_of
from closecall.backends.onnx.runtime import OnnxRuntime
from closecall.backends.quantised.model import Call, Layer, Loss, Visit, outputs_of
from closecall.backends.quantised.onnx_files import float_graph
from closecall.backends.quantised.onnx_files.index import Index, with_inner_nodes
from closecall.backends.quantised.onnx_files.runs import Forward, Rerouted, node_by_node
from closecall.backends.quantised.onnx_files.sites import Site, find_sites
from closecall.backends.runtime_side import RuntimeSide
from closecall.types.arrays import to_numpy
from closecall.types.coverage import Gap
from closecall.types.trace import RunRequest
from closecall.types.wording import some


def open_file(role: str, file: OnnxFile, job: Job) -> "QuantisedFile | None":
    proto = load_graph(file.path)
    found = _quantised_ops(proto, proto.graph.node)
    return QuantisedFile(role, file, job, Index(file.path, proto)) if found else None


def _quantised_ops(proto: onnx.ModelProto, nodes: Any) -> list[str]:
    every = with_inner_nodes((*nodes, *(node for f in proto.functions for node in f.node)))
    return sorted({n.op_type for n in every if float_graph.QUANTISED_OP.fullmatch(n.op_type)})


class QuantisedFile:
    def __init__(self, role: str, file: OnnxFile, job: Job, index: Index) -> None:
        self._role, self._file, self._index = role, file, index
        self._job = dataclasses.replace(job, loss=None, needs_grad=False)
        # It refuses a graph that is not valid, before any of it is taken apart.
        self._runtime = OnnxRuntime(file)
        sites = find_sites(index)
        self._nodes = float_graph.float_nodes(index, sites)
        self._sites = _with_layers([site for site in sites if site.weight or site.outputs])
        self._called = [(site, layer) for site, layer in self._sites if site.input]
        self.layers = [layer for _, layer in self._sites]
        self.gaps: list[Gap] = []
        self.unread = None
        if left := _quantised_ops(index.proto, self._nodes):
            what = f"the quantisation in {some(left)} of {file.path.name} cannot be taken out"
            self.unread = Gap(what, "quantise it in the QDQ format, or dynamically")
        formats = frozenset(site.weight.format for site in sites if site.weight)
        self.stored_format = formats, any(site.outputs or site.inputs for site in sites)

    def floats(self) -> Mapping[str, Tensor]:
        return self._runtime.parameters

    def keeps_norm(self, prefix: str) -> bool:
        return any(node.op_type == "BatchNormalization" for node in self._index.proto.graph.node)

    @contextlib.contextmanager
    def float_form(self, tensors: Mapping[str, Tensor]) -> Iterator[OnnxFile]:
        turned = {s.weight.name for s, _ in self._sites if s.weight and s.weight.transposed}
        arrays = {name: to_numpy(t.T if name in turned else t) for name, t in tensors.items()}
        with float_graph.written(self._index, self._nodes, arrays) as path:
            yield dataclasses.replace(self._file, path=path)

    def run(self, visit: Visit, names: tuple[str, ...] | None) -> dict[str, Tensor]:
        index, real = self._index, self._runtime.forward
        read = (n for site, _ in self._called for n in (*self._operands(site), site.output))
        taps = [n for n in dict.fromkeys(read) if n in index.makers and n not in index.outputs]

        def forward(inputs: list[Tensor]) -> list[Tensor]:
            given = {port.name: t for port, t in zip(self._runtime.ports, inputs, strict=True)}
            with float_graph.written(index, index.proto.graph.node, {}, taps) as path:
                session = sessions.open_session(path, self._file.level)
                results = sessions.run_session(session, given)
            values = given | dict(zip((*index.outputs, *taps), results, strict=True))
            for site, layer in self._called:
                operands = {
                    name: values[name] if name in values else index.tensor(name)
                    for name in self._operands(site)
                }
                step = functools.partial(self._step_in_floats, site, operands)
                visit(Call(layer, operands[site.input or ""], values[site.output], step))
            # The extra outputs keep some ops from being fused, so the results come from the file.
            return real(inputs)

        return self._outputs(self._runtime, forward, names)

    def run_in_floats(
        self,
        visit: Visit,
        names: tuple[str, ...],
        tensors: Mapping[str, Tensor],
        loss: Loss | None = None,
    ) -> dict[str, Tensor]:
        with self.float_form(tensors) as file:
            runtime = OnnxRuntime(file)
        called = {site.output: (site, layer) for site, layer in self._called}

        def show(output: str, input: Tensor, value: Tensor) -> Tensor:
            replaced = visit(Call(called[output][1], input, value, lambda input, _: input))
            return value if replaced is None else replaced.detach()

        shown = {name: site.input or "" for name, (site, _) in called.items()}
        forward = functools.partial(node_by_node, runtime, shown, show)
        return self._outputs(runtime, forward, names)

    def _outputs(
        self, runtime: OnnxRuntime, forward: Forward, names: tuple[str, ...] | None
    ) -> dict[str, Tensor]:
        """Through a side, which binds the arguments and names the results."""
        side = RuntimeSide(self._role, Rerouted(runtime, forward), self._job)
        return outputs_of(side.run(RunRequest(backward=False, output_names=names)))

    def _operands(self, site: Site) -> list[str]:
        """What its float nodes read, besides its weight and each other."""
        own = {name for node in site.in_floats for name in node.output}
        own |= {"", site.weight.name} if site.weight else {""}
        read = (site.input or "", *(name for node in site.in_floats for name in node.input))
        return [name for name in dict.fromkeys(read) if name not in own]

    def _step_in_floats(
        self, site: Site, operands: Mapping[str, Tensor], input: Tensor, weight: Tensor | None
    ) -> Tensor:
        values = {n: t.float() if t.is_floating_point() else t for n, t in operands.items()}
        values[site.input or ""] = result = input
        if site.weight and weight is not None:
            values[site.weight.name] = weight.T if site.weight.transposed else weight
        for node in site.in_floats:
            step = Step(node, node.op_type, {}, tuple(node.input), place_of(node), 0)
            (result,) = self._runtime.kernels.run(step, [values.get(n) for n in node.input])
            values[node.output[0]] = result
        return result.clamp(*site.limits) if site.limits else result


def _with_layers(sites: list[Site]) -> list[tuple[Site, Layer]]:
    """A layer is named after the module that it came from, if it is that module's only one."""
    modules = [place_of(site.node).module if site.op else None for site in sites]
    uses, taken, layers = Counter(modules), Counter[str](), []
    for site, module in zip(sites, modules, strict=True):
        weight = site.weight
        name = module if module and uses[module] == 1 else weight.name if weight else site.input
        taken[name or ""] += 1
        number = taken[name or ""]
        layer = Layer(
            name=f"{name}" if number == 1 else f"{name} ({number})",
            weight_name=weight and weight.name,
            weight=weight and weight.read,
            inputs=site.inputs,
            outputs=site.outputs,
        )
        layers.append((site, layer))
    return layers
