"""One seed gives one pair of models, and the right answer for it."""

import copy
from collections import Counter
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from benchmarks.accuracy import measure
from benchmarks.accuracy.architectures import ARCHITECTURES, make_inputs, make_model
from benchmarks.accuracy.faults import FAULTS
from benchmarks.accuracy.rewrites import NARROWING, REWRITES, choose_rewrites
from benchmarks.accuracy.side import Side

DTYPES = ("float32", "float16", "bfloat16")
HARMLESS_SHARE = 0.4
# Harmless rewrites stay a hundred times below this in float64. It weeds out edits that move bits
# but not the maths, such as a dropped key bias, which the softmax cancels.
OTHER_MATHS = 1e-9
# A downcast is a fault if it multiplies the worst error by this much: six bits.
MANY_DIGITS = 64
PLACES_PER_FAULT = 4


@dataclass(frozen=True)
class Planted:
    name: str
    module: str
    detail: str
    verdict: str
    # The gap that the fault opens in float64, or the factor by which it raises the error.
    effect: float


@dataclass(frozen=True)
class Label:
    """What a pair is, without its tensors."""

    seed: int
    architecture: str
    dtype: str
    rewrites: tuple[str, ...]
    fault: Planted | None

    def __str__(self) -> str:
        rewrites = " + ".join(self.rewrites) or "no rewrite"
        truth = "harmless"
        if fault := self.fault:
            truth = f"{fault.name} in {fault.module} ({fault.detail}; effect {fault.effect:.1e})"
        return f"{self.seed}: {self.architecture}, {self.dtype}, {rewrites}; {truth}"


@dataclass(frozen=True)
class Pair:
    label: Label
    reference: Side
    candidate: Side
    inputs: tuple[Tensor, ...]


def make_pair(seed: int, device: str = "cpu") -> Pair:
    rng = Random(seed)
    harmless = rng.random() < HARMLESS_SHARE
    name, dtype_name = rng.choice(list(ARCHITECTURES)), rng.choice(DTYPES)
    architecture, dtype = ARCHITECTURES[name], getattr(torch, dtype_name)
    count = rng.choice((1, 1, 2) if harmless else (0, 0, 1, 1, 2))
    rewrites = choose_rewrites(architecture, dtype, count, rng)
    reference_dtype = torch.float32 if set(rewrites) & set(NARROWING) else dtype
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        reference = Side(make_model(architecture, rng), architecture.inputs)
        reference.to(device, reference_dtype)
        inputs = make_inputs(architecture, rng, reference_dtype, device)
        candidate, fault = copy.deepcopy(reference), None
        for rewrite in rewrites:
            REWRITES[rewrite](candidate, dtype, rng)
        if not harmless:
            candidate, fault = _plant(candidate, inputs, dtype, rng)
    return Pair(Label(seed, name, dtype_name, rewrites, fault), reference, candidate, inputs)


def _plant(
    clean: Side, inputs: tuple[Tensor, ...], dtype: torch.dtype, rng: Random
) -> tuple[Side, Planted]:
    """Draw faults until one changes a real bit and is a fault in float64 too."""
    real, exact = measure.run(clean, inputs), measure.run_float64(clean, inputs)
    places = _places(clean, inputs)
    for name in rng.sample(list(FAULTS), len(FAULTS)):
        fault = FAULTS[name]
        if fault.verdict == "imprecise" and dtype != torch.float32:
            continue
        suitable = [place for place in places if fault.suits(clean.get_submodule(place))]
        for place in rng.choices(suitable, k=PLACES_PER_FAULT) if suitable else ():
            faulty = copy.deepcopy(clean)
            with torch.no_grad():
                detail = fault.plant(faulty.get_submodule(place), rng)
            results = measure.run(faulty, inputs)
            if measure.same_bits(real, results) or not measure.is_finite(results):
                continue
            if fault.verdict == "imprecise":
                effect, needed = measure.gap(exact, results) / measure.gap(exact, real), MANY_DIGITS
            else:
                effect = measure.gap(exact, measure.run_float64(faulty, inputs))
                needed = OTHER_MATHS
            if effect >= needed:
                return faulty, Planted(name, place, detail, fault.verdict, effect)
    raise RuntimeError("No fault had any effect on this model.")


def _places(side: Side, inputs: tuple[Tensor, ...]) -> list[str]:
    """Modules that run, and own no tied weight: a fault in one of those has two right names."""
    called = set()
    probe = copy.deepcopy(side)
    for module in probe.modules():
        module.register_forward_pre_hook(lambda module, _: called.add(module))
    with torch.no_grad():
        probe(*inputs)
    owners = Counter(id(weight) for _, weight in probe.named_parameters(remove_duplicate=False))
    return [
        name
        for name, module in probe.named_modules()
        if module in called and all(owners[id(w)] == 1 for w in module.parameters(recurse=False))
    ]
