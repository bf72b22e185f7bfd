"""Every result has passed. These checks look for a fault in the values behind them."""

import dataclasses
from collections.abc import Callable

from closecall.align.results import Pair
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence
from closecall.judge.location import precision_loss
from closecall.judge.location.added_rounding import added_rounding
from closecall.judge.location.culprits import Blame, culprit_at
from closecall.judge.location.flipped_decisions import ruined_decision
from closecall.judge.location.locator import Locator
from closecall.types.finding import Verdict

# It gets the results whose real bits differ. A blame without a verdict only adds its notes.
Check = Callable[[Evidence, Locator, list[Pair]], Inquiry[Blame | None]]


def _loss_in_a_table_or_decision(
    evidence: Evidence, locator: Locator, unequal: list[Pair]
) -> Inquiry[Blame | None]:
    for index, ratio in precision_loss.hidden_losses(locator.matching, locator.results(unequal)):
        blame = yield from locator.lost_digits([index])
        return dataclasses.replace(blame, verdict=blame.verdict or Verdict.IMPRECISE, excess=ratio)
    return None


def _wrong_kernel(
    evidence: Evidence, locator: Locator, unequal: list[Pair]
) -> Inquiry[Blame | None]:
    """A loss too small for `imprecise`. A kernel that is wrong in one dtype looks just so."""
    notable = precision_loss.first_notable(locator.matching, locator.results(unequal))
    if notable is None:
        return None
    blame = yield from locator.lost_digits([notable])
    if blame.verdict:
        return blame
    where = blame.culprit and (blame.culprit.module or blame.culprit.function)
    return Blame(notes=(f"the candidate is less accurate in {where}: {blame.cause}",) * bool(where))


_CHECKS: tuple[Check, ...] = (
    _loss_in_a_table_or_decision,
    ruined_decision,
    added_rounding,
    _wrong_kernel,
)


def find_hidden_fault(evidence: Evidence, locator: Locator) -> Inquiry[Blame]:
    """If there is none, the place where the real bits first differ."""
    for node in locator.nodes:
        if node.kernel_wrong or node.kernel_error > precision_loss.LOSSY_KERNEL:
            return Blame(
                culprit_at(node, locator.nodes),
                f"{node.op} is {node.kernel_error:,.0f} roundings away from its exact_rule",
                verdict=Verdict.DIFFERENT if node.kernel_wrong else Verdict.IMPRECISE,
                excess=node.kernel_error,
            )
    unequal = [pair for pair in evidence.pairing.pairs if not evidence.unchanged(pair)]
    notes: tuple[str, ...] = ()
    for check in _CHECKS if unequal else ():
        if blame := (yield from check(evidence, locator, unequal)):
            if blame.verdict:
                return blame
            notes += blame.notes
    return Blame(locator.first_other_bits(unequal), notes=notes)
