"""Each model is quantised once for each format. A case then replaces a few of its modules."""

import contextlib
import copy
import io
import tempfile
from pathlib import Path
from typing import NamedTuple

import onnx
import torch
from huggingface_hub import hf_hub_download

from benchmarks.quantised import faults, models
from benchmarks.quantised.quantisers import QUANTISERS, quantised_file


class Case(NamedTuple):
    # None for a correct model.
    fault: str | None
    # A part of the name under which it should be reported.
    place: str | None
    arguments: dict


class Setup(NamedTuple):
    model: str
    format: str
    correct: int
    faulty: int

    @property
    def meets_outliers(self):
        """One scale for all of a transformer's activations, whose outliers may truly ruin it."""
        return self.format.startswith(("torch.ao", "ONNX dynamic")) or "static" in self.format


BY_HAND = {
    "int8 by hand": (models.to_nearest(8), "int8"),
    "int4 by hand": (models.to_nearest(4), "int4"),
    "int4 GPTQ": (models.with_gptq, "int4"),
    "int4 AWQ": (models.with_awq, "int4"),
    "int8 SmoothQuant": (models.with_smoothquant, "int8"),
}
_ON_RESNET = ("quanto int8", "quanto int4", "quanto float8", "int8 by hand")
_ON_MINILM = [Setup("MiniLM", name, 4, 6) for name in QUANTISERS]
# The formats whose verdicts are quickest get the most cases.
SETUPS = [
    Setup("SmolLM2", "torchao int4", 1, 1),
    *(Setup("MiniLM", name, 2, 3) for name in ("int4 GPTQ", "int4 AWQ", "int4 by hand")),
    *(s for s in _ON_MINILM if not s.meets_outliers and "bitsandbytes" not in s.format),
    *(s._replace(correct=2, faulty=3) for s in _ON_MINILM if "bitsandbytes" in s.format),
    *(s._replace(correct=1, faulty=1) for s in _ON_MINILM if s.meets_outliers),
    *(Setup("ResNet-18", name, 4, 6) for name in _ON_RESNET),
    Setup("ResNet-18", "ONNX QDQ, per channel", 1, 1),
    Setup("SmolLM2", "int8 SmoothQuant", 1, 1),
    Setup("SmolLM2", "bitsandbytes nf4", 1, 1),
    Setup("SmolLM2", "torch.ao dynamic", 1, 0),
    Setup("MiniLM", "ONNX MatMulNBits", 1, 1),
    Setup("MiniLM", "ONNX dynamic, per channel", 1, 1),
]


def cases(setup, rng):
    """A case holds only until the next one is drawn."""
    return (_of_file if setup.format.startswith("ONNX") else _of_modules)(setup, rng)


@contextlib.contextmanager
def _replaced(model, modules):
    before = {name: model.get_submodule(name) for name in modules}
    for name, module in modules.items():
        model.set_submodule(name, module)
    yield
    for name, module in before.items():
        model.set_submodule(name, module)


def _copied(module):
    """quanto's tensors refuse deepcopy."""
    if not hasattr(module, "weight_qtype"):
        return copy.deepcopy(module)
    torch.save(module, saved := io.BytesIO())
    return torch.load(io.BytesIO(saved.getvalue()), weights_only=False)


def _of_modules(setup, rng):
    model = models.load(setup.model)
    quantise, precision = BY_HAND.get(setup.format) or (QUANTISERS[setup.format], None)
    batch = models.draw_input(setup.model, rng, 64 if "GPTQ" in setup.format else 8)
    small = quantise(models.sharing_embeddings(model), batch)
    layers = models.weighted(model)
    if precision:
        own = dict(small.named_parameters())
        layers = [n for n in layers if not model.get_submodule(n).weight.equal(own[f"{n}.weight"])]

    def case(fault=None, place=None):
        given = {"reference": model, "candidate": small, "precision": precision}
        return Case(fault, place, given | {"args": (models.draw_input(setup.model, rng),)})

    for number in range(setup.correct):
        # The further correct models keep a few layers in floats, as a mixed-precision one does.
        free = [n for n in layers if "AWQ" not in setup.format or "attention" not in n]
        kept = rng.sample(free, 3) if number else []
        with _replaced(small, {name: copy.deepcopy(model.get_submodule(name)) for name in kept}):
            yield case()
    for fault in rng.sample(_faults_for(setup), setup.faulty):
        kinds = faults.IN_THE_CODE.get(fault, ())
        fitting = [n for n, m in model.named_modules() if type(m).__name__.endswith(kinds)]
        name = rng.choice(fitting or layers)
        module = _copied(small.get_submodule(name))
        fault(module, model.get_submodule(name), rng)
        with _replaced(small, {name: module}):
            yield case(_NAMES[fault], name)


_NAMES = {value: name.replace("_", " ") for name, value in vars(faults).items() if callable(value)}


def _faults_for(setup):
    found = [*faults.ANY_WEIGHT, faults.epsilon]
    found += [faults.activation] * (setup.model != "SmolLM2")
    if setup.format.startswith("torchao int"):
        found += [faults.rounds_down, faults.top_code_wraps]
    if setup.format.startswith(("torchao int4", "int4 GPTQ")):
        found += [faults.zero_point]
    return found + [faults.rounds_down] * (setup.format == "int4 GPTQ")


def _of_file(setup, rng):
    with tempfile.TemporaryDirectory() as folder:
        source, given = Path(folder, "float.onnx"), models.draw_input(setup.model, rng)
        if setup.model == "MiniLM":
            source.symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
            feeds = {"input_ids": given, "attention_mask": torch.ones_like(given)}
            feeds["token_type_ids"], batch = torch.zeros_like(given), {}
        else:
            axes = {"x": {0: "batch"}}
            settings = {"input_names": ["x"], "output_names": ["logits"], "dynamic_axes": axes}
            torch.onnx.export(models.load(setup.model), (given,), source, dynamo=False, **settings)
            feeds, batch = {"x": given}, {"x": models.draw_input(setup.model, rng, 8)}
        path = quantised_file(source, batch, setup.format.removeprefix("ONNX "))
        arguments = {"reference": source, "candidate": path, "kwargs": feeds}
        yield Case(None, None, arguments)
        proto = onnx.load_model(path)
        scales = [t for t in proto.graph.initializer if t.name.startswith("onnx::")]
        tensor = rng.choice([t for t in scales if "scale" in t.name and "quantized" not in t.name])
        values = onnx.numpy_helper.to_array(tensor) * rng.choice([0.9, 1.03])
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        onnx.save_model(proto, path)
        yield Case("wrong scale", tensor.name.rpartition("_scale")[0], arguments)
