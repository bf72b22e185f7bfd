"""Every gradient is accounted for: compared, skipped for a reason, or lost, which is a fault."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from closecall.align.results import Pairing, frozen_parts
from closecall.align.weights import Relation
from closecall.judge import constants
from closecall.judge.asks import Traces
from closecall.judge.evidence import Evidence, Shadow
from closecall.judge.location.culprits import tensor_culprit
from closecall.types.coverage import Coverage, Gap
from closecall.types.errors import Error
from closecall.types.finding import Culprit, Finding, Verdict
from closecall.types.graph import Origin
from closecall.types.precision import is_float
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Capability, Key, Kind, Side, Trace
from closecall.types.wording import some


class Asked(NamedTuple):
    sides: tuple[Side, Side]
    backward: bool | None
    if_meant: str = "if that is meant, pass backward=False"


class _Lost(NamedTuple):
    culprit: Culprit
    cause: str
    advice: str


def require_some(backward: bool | None, *traces: Trace) -> None:
    if backward and not any(trace.backward for trace in traces):
        raise Error(
            "backward=True, but no result requires a gradient. "
            "Call requires_grad_() on an input or a parameter, or leave backward out."
        )


def accounted(
    finding: Finding, pairing: Pairing, traces: Traces, evidence: Evidence | None, asked: Asked
) -> Finding:
    """The finding on the results, with what follows from the gradients that are not among them."""
    if asked.backward is False:
        return finding
    account = _Account(pairing, traces, evidence, asked)
    differentiable = sum(trace.differentiable for trace in traces)
    differentiable = differentiable or 2 * all(trace.backward for trace in traces)
    outcomes = list((account.on_neither, account.on_one, account.on_both)[differentiable]())
    for outcome in outcomes:
        if isinstance(outcome, Coverage):
            finding = finding.covering(outcome)
    lost = next((outcome for outcome in outcomes if isinstance(outcome, _Lost)), None)
    if lost is None or not (finding.passed or finding.verdict is Verdict.INCONCLUSIVE):
        # A fault in the values comes first, and may be the reason.
        return finding
    return Finding(
        verdict=Verdict.DIFFERENT,
        summary="A gradient exists on one side only.",
        culprit=lost.culprit,
        cause=lost.cause,
        advice=(lost.advice,),
        coverage=finding.coverage,
        notes=finding.notes,
        tensors=finding.tensors,
    )


def forward_only(finding: Finding, traces: Traces, backward: bool | None) -> Finding:
    """For a finding that rests on the forward pass of a candidate with no gradients."""
    if backward or (backward is None and any(trace.gradient_wanted for trace in traces)):
        what = "a gradient was asked for, but only the forward pass could be compared"
        return finding.covering(Coverage(gaps=(Gap(what, "pass backward=False"),)))
    unasked = backward is None and traces[REFERENCE].differentiable
    scope = "Forward only: the candidate is built for inference."
    return finding.covering(Coverage(scope=(scope,) * unasked))


@dataclasses.dataclass(frozen=True)
class _Account:
    pairing: Pairing
    traces: Traces
    evidence: Evidence | None
    asked: Asked

    @property
    def wanted(self) -> bool:
        """By `backward=True`, by `loss`, or by an input that requires a gradient."""
        return bool(self.asked.backward) or any(trace.gradient_wanted for trace in self.traces)

    def on_neither(self) -> Iterator[Coverage]:
        for role, trace in zip(ROLES, self.traces, strict=True):
            if not trace.backward:
                continue
            what = f"the gradients that only the {role} leaves in .grad"
            # A step may clear them at its start or at its end. They show in the weights.
            if any(Key(Kind.AFTER, name) in trace.results for name in trace.state.trainable):
                yield Coverage(skipped=(what,))
            else:
                advice = "look for a lost backward(); if that is meant, end with zero_grad()"
                yield Coverage(gaps=(Gap(what, advice),))
        if any(trace.gradient_wanted and trace.autograd_off for trace in self.traces):
            what = "a gradient was asked for, but autograd is off"
            yield Coverage(
                gaps=(Gap(what, f"call this outside inference_mode(); {self.asked.if_meant}"),)
            )
        elif any(trace.state.trainable and trace.autograd_off for trace in self.traces):
            yield Coverage(scope=("Forward only: autograd is off.",))

    def on_one(self) -> Iterator[Coverage | _Lost]:
        side = CANDIDATE if self.traces[REFERENCE].differentiable else REFERENCE
        role, for_inference = ROLES[side], self._is_for_inference(side)
        if for_inference and not self.wanted:
            yield Coverage(scope=(f"Forward only: the {role} is built for inference.",))
        elif side == REFERENCE and Capability.GRADIENTS not in self.asked.sides[side].capabilities:
            what = "a gradient was asked for, but the reference has none to compare it with"
            yield Coverage(gaps=(Gap(what, "pass backward=False, or use another reference"),))
        else:
            output = next(key.name for key in self.traces[side].results if key.kind is Kind.OUTPUT)
            why = "look for detach(), no_grad, or code that autograd does not see"
            if for_inference:
                why = "loss=, backward=True or an input with requires_grad asks for one"
            cause = f"the {role}'s results have no gradient"
            yield _Lost(
                Culprit(phase="backward", tensor=output), cause, f"{why}; {self.asked.if_meant}"
            )

    def on_both(self) -> Iterator[Coverage | _Lost]:
        uncompared = [self._uncompared(side) for side in (REFERENCE, CANDIDATE)]
        for side, names in enumerate(uncompared):
            other, skipped = 1 - side, []
            room = self._room(other, uncompared[other]) if names else 0
            for name in names:
                if lost := self._frozen(name, side):
                    yield lost
                elif self.traces[side].results[Key(Kind.GRADIENT, name)].real.numel() <= room:
                    skipped.append(name)
                else:
                    cause = (
                        f"the {ROLES[side]} trains it, and the {ROLES[other]} has no such weight"
                    )
                    why = "look for a parameter that was dropped or not registered"
                    advice = f"{why}; {self.asked.if_meant}"
                    yield _Lost(tensor_culprit(name, "backward"), cause, advice)
            what = (
                f"the gradient of {some(skipped)} in the {ROLES[side]}: the {ROLES[other]} holds "
                "those weights in another form, perhaps folded or merged"
            )
            if skipped and self.asked.backward:
                advice = "pair renamed weights with names=, or compare before folding"
                yield Coverage(gaps=(Gap(what, advice),))
            elif skipped:
                yield Coverage(skipped=(what,))

    def _uncompared(self, side: int) -> list[str]:
        """Tensors that really get a gradient, which was set against none."""
        trace = self.traces[side]
        names = self.pairing.unpaired(Kind.GRADIENT, side, trace)
        # NumPy and JAX arguments get one without anybody's asking.
        names = [name for name in names if trace.gradient_wanted or name not in trace.inputs]
        return [name for name in names if trace.results[Key(Kind.GRADIENT, name)].real.any()]

    def _frozen(self, name: str, side: int) -> _Lost | None:
        """The other side has the same values, and no gradient for them."""
        other = self.traces[1 - side]
        match = self.pairing.match_of(name, side)
        if name in self.traces[side].inputs:
            frozen, label = [name] * (Key(Kind.GRADIENT, name) not in other.results), name
        elif match:
            frozen, label = frozen_parts(match, self.traces)[1 - side], match.name
        else:
            return None
        if not frozen:
            return None
        is_buffer = frozen[0] in other.state.tensors and frozen[0] not in other.state.parameters
        how = "is a buffer" if is_buffer else "requires no gradient"
        advice = f"make it a parameter with requires_grad on both sides; {self.asked.if_meant}"
        if match and len(match.sides[1 - side].names) > 1:
            how = f"its part {frozen[0]} {how}"
        cause = f"it is trained in the {ROLES[side]}, and {how} in the {ROLES[1 - side]}"
        return _Lost(tensor_culprit(label, "backward"), cause, advice)

    def _room(self, side: int, uncompared: list[str]) -> float:
        """How many elements of the other side's weights this side could hold in another form."""
        trace = self.traces[side]
        same = (m for m in self.pairing.matches if m.relation is not Relation.DIFFERS)
        settled = {name for match in same for name in match.sides[side].names} - set(uncompared)
        settled |= {name for tie in trace.state.ties if settled & set(tie) for name in tie}
        held = [t for name, t in trace.state.tensors.items() if name not in settled and is_float(t)]
        room = sum(tensor.numel() for tensor in held)
        if self.evidence is None:
            return room
        runs, other = self.evidence.sides[side], self.evidence.sides[1 - side]
        if runs.other_runtime or any(runs.unshadowed):
            return float("inf")
        alone = map(runs.exact.nodes.__getitem__, constants.one_sided(runs, other, settled))
        return room + sum(n.fingerprint.numel for n in alone if n.name not in trace.state.tensors)

    def _is_for_inference(self, side: int) -> bool:
        trace = self.traces[side]
        if Capability.GRADIENTS not in self.asked.sides[side].capabilities:
            return True
        if not trace.state.trainable:
            return True
        if trace.state.is_module or self.evidence is None:
            return False
        # A function that hands a model's weights to NumPy or to a runtime does not train them.
        outputs = (pair for pair in self.pairing.pairs if pair.kind is Kind.OUTPUT)
        nodes = self.evidence.sides[side].exact.nodes
        from_weights: list[bool] = []
        for node in nodes:
            inherited = node.origin is not Origin.UNSHADOWED and any(
                from_weights[parent] for parent in node.parents
            )
            from_weights.append(node.origin is Origin.PARAMETER or inherited)
        computes = (
            mark and node.origin is Origin.COMPUTED and node.from_input
            for node, mark in zip(nodes, from_weights, strict=True)
        )
        unshadowed = all(self.evidence.shadow(pair, side) is Shadow.MISSING for pair in outputs)
        return unshadowed and not any(computes)
