"""The order of the experiments on a compiled side, and what the report says of each."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import nn

from closecall.align.names import unwrapped
from closecall.backends.compile import fixes, places, private, stale
from closecall.backends.compile.bench import Bench
from closecall.backends.compile.graphs import FxOp, Recompiler
from closecall.backends.symptom import Outcome
from closecall.backends.torch.discovery import Holdings, find_roots
from closecall.backends.trial import Trial
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Culprit, Finding
from closecall.types.graph import Origin
from closecall.types.roles import ROLES
from closecall.types.trace import Kind
from closecall.types.wording import count, some

_KEEP_OUT = "keep that code out of the graph with torch.compiler.disable"


class Search:
    def __init__(self, finding: Finding, bench: Bench, trial: Trial, side: int) -> None:
        self._finding, self._bench, self._trial = finding, bench, trial
        self._role = ROLES[side]
        self._given: Any = trial.given[side]
        self._recompiler = Recompiler()
        self._checked = ["uncompiled, the sides agree"]
        self._advice: list[str] = []

    def run(self) -> Finding:
        with contextlib.closing(self._recompiler) as recompiler:
            fresh = self._bench.test("a fresh compile", recompiler.following(None))
            if not recompiler.steps():
                # It ran as its source does, which says nothing of the compiler.
                fresh = Outcome.UNKNOWN
            if fresh is Outcome.SHOWS:
                self._checked.append("a fresh compile has the fault too")
                return self._other_draws() or self._in_the_compiler()
            if fresh is Outcome.GONE and self._bench.test("the cached graph") is Outcome.SHOWS:
                self._advice.append("call torch.compiler.reset(), or compile after the last change")
                return self._outside_the_graphs(
                    f"the {self._role}'s cached graph is stale: a fresh compile is right"
                )
            cause = f"the {self._role} is wrong when compiled, and right when not"
            return self._explained(cause, stale.between_right_and_wrong(self._bench.symptom))

    def _other_draws(self) -> Finding | None:
        graphs, fix = self._recompiler.graphs, fixes.with_inductor(fixes.OWN_RANDOM_NUMBERS)
        draws = any(node.origin is Origin.RANDOM for node in self._bench.symptom.source.nodes)
        if not draws or all(private.inductor_options(graph.backend) is None for graph in graphs):
            return None
        whole = self._recompiler.following(fix.plan(self._recompiler.steps()))
        if self._bench.test(fix.argument, whole) is not Outcome.GONE:
            # Other draws would pass for the fault in every further experiment.
            for graph in graphs:
                graph.backend = private.with_options(graph.backend, fix.options)
            return None
        # The judge rules again, on the same draws. The code as it really runs stays uncompared.
        with self._recompiler.following(fix.plan(self._recompiler.steps())):
            finding = self._trial.judge()
        what = (
            "inductor draws random numbers with a generator of its own; "
            f"made to use eager's, the {self._role} agrees"
        )
        gap = Gap(what, f"switch dropout off with eval(), or compile with {fix.argument}")
        return finding.covering(Coverage(gaps=(gap,))) if finding.passed else finding

    def _in_the_compiler(self) -> Finding:
        bench, recompiler = self._bench, self._recompiler
        backends = fixes.try_backends(bench, recompiler)
        if backends.wrong == "eager":
            cause = f"dynamo traces the {self._role} wrongly: even the eager backend shows it"
            self._advice.append(_KEEP_OUT)
            return self._outside_the_graphs(cause, traced=True)
        own = dict.fromkeys(private.backend_name(graph.backend) for graph in recompiler.graphs)
        everything = recompiler.steps()

        def shows(steps: Sequence[FxOp]) -> bool:
            what = f"compiling only {count(len(steps), 'op')} from {places.op_name(steps[0])} on"
            plan = fixes.plan_with(backends.wrong, steps)
            return bench.test(what, recompiler.following(plan)) is Outcome.SHOWS

        # Unless the graph is right op by op, any stretch of it would seem to have the fault.
        can_narrow = "eager" in backends.right
        steps = places.narrow(everything, shows) if can_narrow else everything
        if len(steps) < len(everything):
            own = dict.fromkeys(private.backend_name(step.graph.backend) for step in steps)
        cause = f"the {backends.wrong or ' or '.join(own)} backend miscompiles the {self._role}"
        if len(steps) == len(everything) and not (can_narrow and shows(steps)):
            # A backend that seemed right may then only have been spared the fault's trigger.
            return self._explained(cause, stale.between_right_and_wrong(bench.symptom))
        if backends.right:
            cause += f" (right: {', '.join(backends.right)})"
        ops = some(places.op_name(step) for step in steps)
        self._checked.append(f"the fault stays with nothing compiled but {ops}")
        fix, tried = fixes.find_fix(bench, recompiler, steps)
        if fix:
            self._advice.append(f"compile with {fix.argument}: tried, and it removes the fault")
        elif tried:
            self._checked.append(f"no pass or setting removes it, of {tried} tried")
        culprit = places.culprit_of(steps, self._names(), bench.symptom.phase)
        if len(steps) < len(everything):
            self._advice.append(_KEEP_OUT)
        return self._explained(cause, culprit)

    def _outside_the_graphs(self, cause: str, *, traced: bool = False) -> Finding:
        symptom = self._bench.symptom
        if hooked := stale.ignored_hooks(self._bench, self._modules()):
            cause += f"; it leaves out the hooks of {some(name or 'the model' for name in hooked)}"
            self._checked.append("without those hooks, the source gives the compiled results")
            return self._explained(cause, Culprit(phase=symptom.phase, module=hooked[0] or None))
        if traced and (step := places.first_unknown_value(self._bench, self._recompiler)):
            return self._explained(cause, places.culprit_of([step], self._names(), symptom.phase))
        return self._explained(cause, stale.between_right_and_wrong(symptom))

    def _explained(self, cause: str, culprit: Culprit | None) -> Finding:
        finding, symptom = self._finding, self._bench.symptom
        first = next(key for key in symptom.wrong if key.kind is symptom.kind)
        if not (culprit and (culprit.module or culprit.op or culprit.source)):
            culprit = Culprit(phase=symptom.phase, tensor=unwrapped(first.name))
        elif first.kind is Kind.AFTER:
            culprit = dataclasses.replace(culprit, tensor=unwrapped(first.name))
        return dataclasses.replace(
            finding,
            culprit=culprit,
            cause=cause,
            coverage=finding.coverage | Coverage(checked=tuple(self._checked)),
            advice=tuple(self._advice),
            in_runtime=True,
        )

    def _modules(self) -> dict[str, nn.Module]:
        """Code that can reach both sides' models has only those named that it compiled."""
        ran = {key for step in self._recompiler.steps() for key in places.modules_of(step)}
        roots = {
            name: root
            for name, root in find_roots(self._given).items()
            if isinstance(root, nn.Module) and ran & set(map(id, root.modules()))
        }
        return dict(Holdings(dict(roots)).modules())

    def _names(self) -> dict[int, str]:
        return {id(module): places.bare(name) for name, module in self._modules().items()}
