"""What is worth varying in an example, found by running the reference alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from closecall.fuzzing.example import Example, Role, role_of
from closecall.fuzzing.sizes import Dimension, Sizes, find_dimensions, resized
from closecall.fuzzing.values import IGNORED, changed_values
from closecall.fuzzing.weights import can_move_alike, constant_weights
from closecall.measure import sizes
from closecall.types.bits import same_bits
from closecall.types.errors import Error, SideError
from closecall.types.precision import is_float
from closecall.types.roles import REFERENCE, ROLES
from closecall.types.trace import Capability, Key, Kind, RunRequest, Trace, Watch

# With an index that repeats, torch leaves open which of the writes wins.
_OVERWRITING = ("index_put", "_index_put_impl", "index_copy", "scatter", "put")
# These take minus infinity for a mask.
_NORMALISING = ("softmax", "logsumexp")


@dataclass(frozen=True)
class Survey:
    dimensions: tuple[Dimension, ...]
    # The RMS of each of the reference's results, and those that have an element that is not finite.
    scales: Mapping[Key, float]
    not_finite: frozenset[Key]
    # The highest rank among the outputs that a gradient flows back into. 0 if there is none.
    gradient_rank: int
    # Integer inputs that may hold the ignored label, and those whose values must not repeat.
    labels: frozenset[str]
    distinct: frozenset[str]
    takes_masked_scores: bool
    has_constant_weights: bool
    can_move_weights: bool


def run_reference(example: Example, watch: Watch = Watch.PLAIN) -> Trace:
    with example.side(REFERENCE) as side:
        watch = watch if Capability.EXACT_VALUES in side.capabilities else Watch.PLAIN
        backward = example.case["backward"] is not False
        return side.run(RunRequest(watch=watch, backward=backward, fingerprints=False))


def not_finite(trace: Trace) -> frozenset[Key]:
    floats = ((key, result.real) for key, result in trace.results.items() if is_float(result.real))
    return frozenset(key for key, real in floats if not sizes.wide(real).isfinite().all())


def survey(example: Example) -> Survey:
    def accepts(lengths: Sizes) -> bool:
        try:
            run_reference(resized(example, lengths, example.job.seed))
        except Error:
            return False
        return True

    trace = run_reference(example)
    try:
        nodes = [
            n for n in run_reference(example, Watch.PINNED).nodes if n.place.phase == "forward"
        ]
    except SideError:
        nodes = []
    overwrites = any(
        node.op.removeprefix("aten.").rstrip("_") in _OVERWRITING
        and not any(name in ("accumulate", "reduce") and on for name, on in node.settings)
        for node in nodes
    )
    integers = {n: t for n, t in example.inputs.items() if role_of(t) is Role.INTEGERS}
    outputs = [result.real for key, result in trace.results.items() if key.kind is Kind.OUTPUT]
    sides = [example.case[role] for role in ROLES]
    return Survey(
        dimensions=tuple(find_dimensions(example, accepts)),
        scales=scales_of(trace),
        not_finite=not_finite(trace),
        gradient_rank=max((t.ndim for t in outputs if trace.backward and is_float(t)), default=0),
        labels=frozenset(name for name in integers if _is_label(example, name)),
        distinct=frozenset(n for n, t in integers.items() if overwrites and is_distinct(t)),
        takes_masked_scores=any(word in node.op for node in nodes for word in _NORMALISING),
        has_constant_weights=any(map(constant_weights, sides)),
        can_move_weights=can_move_alike(*sides),
    )


def is_distinct(tensor: Tensor) -> bool:
    """Along its last dimension."""
    return not tensor.ndim or bool((tensor.sort().values.diff() != 0).all())


def scales_of(trace: Trace) -> dict[Key, float]:
    reals = {key: sizes.finite(sizes.wide(result.real)) for key, result in trace.results.items()}
    return {key: sizes.norm(real) / max(real.numel(), 1) ** 0.5 for key, real in reals.items()}


def _is_label(example: Example, name: str) -> bool:
    """Whether the reference ignores the ignored label. An index would count it from the end."""
    tensor, ignored = example.inputs[name], example.job.kwargs.get("ignore_index", IGNORED)
    if tensor.dtype not in (torch.int32, torch.int64) or type(ignored) is not int:
        return False
    marked = changed_values("ignored", tensor, 0, ignored).to(tensor.device)

    def outputs(values: Tensor) -> list[Tensor] | None:
        try:
            results = run_reference(example.with_inputs({name: values})).results
        except Error:
            return None
        return [result.real for key, result in results.items() if key.kind is Kind.OUTPUT]

    def from_the_end() -> Iterator[list[Tensor] | None]:
        held = (*example.inputs.values(), *run_reference(example).state.tensors.values())
        for length in {
            length for other in held for length in other.shape if length >= -ignored > 0
        }:
            yield outputs(marked.where(marked != ignored, length + ignored))

    if (found := outputs(marked)) is None:
        return False
    return not any(other and all(map(same_bits, found, other)) for other in from_the_end())
