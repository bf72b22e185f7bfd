"""What is kept of each side: its finding, digests of its results, and a count of its ops."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from closecall.align.names import Names, names_that_fit
from closecall.align.results import pair_results
from closecall.align.weights import match_weights
from closecall.judge.asks import Ask, Inquiry
from closecall.judge.comparison import Options, judge_pair
from closecall.judge.first_run import FirstRunKept
from closecall.spellings.ops import OpCall, op_calls
from closecall.types.bits import digest
from closecall.types.errors import SideError
from closecall.types.finding import Finding, Verdict, rank
from closecall.types.precision import FLOAT64, is_float
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Kind, RunRequest, Side, Trace, Watch

# Kind and name, in the reference's terms -> digest.
Bits = dict[tuple[str, str], object]


@dataclass(frozen=True)
class Spelling:
    name: str
    # The name of the side that `finding` compares it with.
    against: str
    finding: Finding
    options: Options
    bits: Bits
    # None where the side's own ops cannot be seen.
    calls: Counter[OpCall] | None
    # In float64 the shadow rounds just as the side does.
    measurable: bool

    def agrees_with(self, other: "Spelling") -> bool:
        """A side without gradients agrees with one that has them, if all else does."""
        shared = self.bits.keys() & other.bits.keys()
        return all(self.bits[key] == other.bits[key] for key in shared)


def judge_spellings(sides: Mapping[str, Side], options: Options) -> Inquiry[list[Spelling]]:
    (first, reference), *others = sides.items()
    spellings, reference_bits = [], Bits()
    # Where the reference has no gradients: the first side that has some.
    differentiable: str | None = None
    translations = yield from _translations([side for _, side in others], options.names)
    for (name, side), names in zip(others, translations, strict=True):
        own = dataclasses.replace(options, names=names)
        kept = FirstRunKept(reference), FirstRunKept(side)
        finding = yield from judge_pair(kept, own)
        plain = kept[REFERENCE].first, kept[CANDIDATE].first
        reference_bits |= _bits(plain, own, REFERENCE)
        seen = yield from _look_inside(side, plain[CANDIDATE].backward)
        spelling = Spelling(name, first, finding, own, _bits(plain, own, CANDIDATE), *seen)
        if finding.passed and not plain[REFERENCE].backward and plain[CANDIDATE].differentiable:
            if differentiable and options.backward is not False:
                spelling = yield from _with_gradients(spelling, differentiable, sides)
            differentiable = differentiable or name
        spellings.append(spelling)
    itself = Finding(verdict=Verdict.IDENTICAL, summary="")
    seen = yield from _look_inside(reference, plain[REFERENCE].backward)
    return [Spelling(first, first, itself, options, reference_bits, *seen), *spellings]


def _with_gradients(spelling: Spelling, other: str, sides: Mapping[str, Side]) -> Inquiry[Spelling]:
    """Judged against `other` too, which has the gradients that the reference lacks."""
    # The user's names lead to the reference's, not to the other side's.
    options = dataclasses.replace(spelling.options, names=None)
    finding = yield from judge_pair((sides[other], sides[spelling.name]), options)
    if rank(finding) > rank(spelling.finding):
        return dataclasses.replace(spelling, against=other, finding=finding, options=options)
    return spelling


def _translations(sides: list[Side], names: Names | None) -> Inquiry[list[Names | None]]:
    if not isinstance(names, Mapping):
        return [names] * len(sides)
    fitting = []
    for side in sides:
        trace = yield Ask(side, RunRequest(backward=False), "a side (plain run)")
        fitting.append(names_that_fit(names, trace.state.tensors))
    # An entry that fits no side is a mistake, which the comparison reports.
    unused = {key: value for key, value in names.items() if not any(key in own for own in fitting)}
    return [own | unused or None for own in fitting]


def _bits(plain: tuple[Trace, Trace], options: Options, side: int) -> Bits:
    trace = plain[side]
    outputs = frozenset(key.name for key in trace.results if key.kind is Kind.OUTPUT)
    bits: Bits = {("structure", ""): (outputs, tuple(trace.labels.values()))}
    pairing = pair_results(*plain, match_weights(*plain, options.names))
    for pair in pairing.pairs:
        if pair.present(side, trace):
            real = pair.real(side, trace)
            bits[pair.kind, pair.name] = digest(real if is_float(real) else real.long())
    changed = {name for kind, name in bits if kind == Kind.AFTER}
    for name, tensor in trace.inputs.items():
        if name not in changed:
            bits[Kind.AFTER, name] = digest(tensor if is_float(tensor) else tensor.long())
    for match in pairing.matches:
        if match.name not in changed:
            held = match.sides[side].join(trace.state.tensors.__getitem__)
            bits[Kind.AFTER, match.name] = digest(held if is_float(held) else held.long())
    return bits


def _look_inside(side: Side, backward: bool) -> Inquiry[tuple[Counter[OpCall] | None, bool]]:
    request = RunRequest(watch=Watch.PINNED, backward=backward, fingerprints=False)
    try:
        trace = yield Ask(side, request, "a side (list of ops)")
    except SideError:
        return None, False
    return op_calls(trace), trace.precision.roundoff > FLOAT64.roundoff
