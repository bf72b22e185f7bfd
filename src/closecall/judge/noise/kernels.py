"""A kernel of another runtime that loses digits steadily, as a long sum does, looks like a bug."""

from closecall.align.results import Pair
from closecall.align.values import ancestors
from closecall.judge.accuracy import IMPRECISE, WITHIN_NOISE
from closecall.judge.asks import Inquiry
from closecall.judge.end_to_end import END_TO_END
from closecall.judge.evidence import Evidence, Shadow
from closecall.judge.noise.source import NoiseSource
from closecall.judge.observed import Observed
from closecall.types.finding import Verdict
from closecall.types.roles import CANDIDATE
from closecall.types.trace import Watch


class _LossyKernel(NoiseSource):
    def explain(self, evidence: Evidence, failing: list[Pair]) -> Inquiry[Evidence]:
        """These pairs have passed the exact test, so the two programs are the same maths."""
        for runs in evidence.sides:
            pairs = [
                pair
                for pair in failing
                if evidence.rulings[pair].verdict is Verdict.DIFFERENT
                and evidence.weaker_shadow(pair) is Shadow.REPLAYED
                and runs.other_runtime
                and _is_off_op_by_op(pair, runs, evidence.rulings[pair].limit)
            ]
            if not (pairs and (yield from _only_loses_digits(pairs, runs))):
                continue
            for pair in pairs:
                ruling = evidence.rulings[pair]
                if runs.side == CANDIDATE and ruling.excess > IMPRECISE:
                    ruling = ruling.but(Verdict.IMPRECISE)
                else:
                    detail = "a kernel loses more digits than the noise allows for"
                    ruling = ruling.but(Verdict.INCONCLUSIVE, detail=detail)
                evidence = evidence.with_rulings({pair: ruling})
        return evidence


def _is_off_op_by_op(pair: Pair, runs: Observed, limit: float) -> bool:
    """If the error goes when the ops run one at a time, it is the optimiser's and no kernel's."""
    nodes = runs.pinned.nodes
    upstream = map(nodes.__getitem__, ancestors(nodes, pair.nodes(runs.side, runs.pinned)))
    off = [node for node in upstream if node.replayed and node.relative_error > limit]
    return bool(off) and all(nodes[n.parents[0]].error > n.error / WITHIN_NOISE for n in off)


def _only_loses_digits(pairs: list[Pair], runs: Observed) -> Inquiry[bool]:
    results = [node for pair in pairs for node in pair.nodes(runs.side, runs.pinned)]
    asked = frozenset(ancestors(runs.pinned.nodes, results))
    audit = yield runs.ask("kernel audit", watch=Watch.PINNED, check_kernels=asked)
    lossy = any(node.kernel_error > WITHIN_NOISE for node in audit.nodes)
    return lossy and not any(node.kernel_wrong for node in audit.nodes)


LOSSY_KERNEL = _LossyKernel(name="kernel audit", test=END_TO_END)
