"""A rewrite of the graph by ONNX Runtime that changes the result."""

import dataclasses
from collections.abc import Callable

from closecall.backends.onnx.diagnosis.suspect import Suspect, blamed
from closecall.backends.onnx.file import Level
from closecall.backends.onnx.graph import Step
from closecall.backends.onnx.values import Rewritten, rewritten
from closecall.backends.symptom import Outcome, Symptom, find_symptom
from closecall.judge.end_to_end import Baseline
from closecall.measure import sizes
from closecall.types.errors import Error
from closecall.types.finding import Finding
from closecall.types.trace import RunRequest
from closecall.types.wording import some

# ONNX Runtime does not list its passes, and ignores a name that it does not know. Clean-ups that
# only open the way for a fusion come last, so that the fusion is named first.
_PASS_NAMES = """
    Pad_Fusion DivMulFusion FuseReluClip GemmSumFusion GemmTransposeFusion NotWhereFusion
    ConvAddFusion ConvMulFusion ConvBNFusion MatMul_BatchNormalization_Fusion ClipQuantRewrite
    ReluQuantRewrite SkipLayerNormFusion EmbedLayerNormFusion AttentionFusion
    GroupQueryAttentionFusion BiasGeluFusion BiasSoftmaxFusion BiasDropoutFusion FastGeluFusion
    QuickGeluFusion GeluFusionL1 GeluFusionL2 LayerNormFusionL1 LayerNormFusionL2
    SimplifiedLayerNormFusion MatMulScaleFusion MatmulTransposeFusion MatMulActivationFusion
    GemmActivationFusion ConvActivationFusion ConvAddActivationFusion MatMulAddFusion
    MatMulIntegerToFloatFusion DynamicQuantizeMatMulFusion MatMulNBitsFusion
    BiasSkipLayerNormFusion SwiGluFusion DQMatMulNBitsFusion SliceConcatToSpaceToDepthFusion
    GatherToSliceFusion GatherSliceToSplitFusion ReshapeFusion NchwcTransformer NhwcTransformer
    TransposeOptimizer QDQSelectorActionTransformer QDQPropagationTransformer QDQS8ToU8Transformer
    DoubleQDQPairsRemover WeightBiasQuantization NoopElimination CastElimination
    CastChainElimination ExpandElimination EliminateSlice EliminateDropout UnsqueezeElimination
    CommonSubexpressionElimination ConstantSharing ConstantFolding QDQFinalCleanupTransformer
    PreShapeNodeElimination EliminateIdentity
"""
_PASSES = tuple(_PASS_NAMES.split())
_LEVEL_BELOW = {
    Level.BASIC: "ORT_DISABLE_ALL",
    Level.EXTENDED: "ORT_ENABLE_BASIC",
    Level.ALL: "ORT_ENABLE_EXTENDED",
}

_REQUEST = RunRequest(backward=False)


def blame(finding: Finding, suspect: Suspect) -> Finding | None:
    """Experiments on the outputs alone find the pass; a whole comparison confirms it."""
    try:
        faulty = suspect.opened().run(_REQUEST)
        symptom = find_symptom(suspect.opened(level=Level.NONE), _REQUEST, faulty, finding)
    except Error:
        return None
    if symptom is None or not suspect.passes(level=Level.NONE):
        return None

    def shows(level: Level, passes_off: tuple[str, ...] = ()) -> bool:
        try:
            trace = suspect.opened(level=level, passes_off=passes_off).run(_REQUEST)
        except Error:
            return False
        return symptom.outcome(trace) is Outcome.SHOWS

    level = next((level for level in (Level.BASIC, Level.EXTENDED) if shows(level)), Level.ALL)
    name = _needed_pass(lambda passes_off: shows(level, passes_off))
    if name and suspect.passes(passes_off=(name,)):
        culprit, fix = f"ONNX Runtime's pass {name}", "without that pass"
        advice = f"pass disabled_optimizers=[{name!r}] to InferenceSession"
    else:
        culprit = f"ONNX Runtime's optimiser, at its {level.name.lower()} level,"
        fix = "without it"
        advice = f"set the session's graph_optimization_level to {_LEVEL_BELOW[level]} or lower"
    earlier = _fused_nodes(suspect, level, name, symptom)
    step = earlier.pop() if earlier else None
    what = f"the result of node {step.name}" if step else "the result"
    what += f", which it fuses with {some(own.name for own in earlier)}" if earlier else ""
    cause = (
        f"the {suspect.role}'s graph is right, but {culprit} changes {what}; {fix} the sides agree"
    )
    return blamed(finding, step, cause, advice)


def _needed_pass(shows: Callable[[tuple[str, ...]], bool]) -> str | None:
    """The last of the shortest run of passes without which the fault goes."""
    if shows(_PASSES):
        return None
    too_few, enough = 0, len(_PASSES)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (middle, enough) if shows(_PASSES[:middle]) else (too_few, middle)
    return _PASSES[too_few]


def _fused_nodes(suspect: Suspect, level: Level, name: str | None, symptom: Symptom) -> list[Step]:
    """The nodes that the rewriting replaced on the way to the first value that it changed."""
    right = {"level": level, "passes_off": (name,)} if name else {"level": Level(level - 1)}
    try:
        before, after = (
            rewritten(dataclasses.replace(suspect.file, **changes), suspect.feeds)
            for changes in (right, {"level": level})
        )
    except Exception:
        # ONNX Runtime cannot save every graph that it can run.
        return []
    steps = suspect.runtime.model.body.steps
    makers = {output: step for step in steps for output in step.proto.output}
    kept = {own for own in makers if own in before.values and own in after.values}
    changed = _first_changed([own for own in makers if own in kept], before, after, symptom)
    # Back from there, as far as values that both graphs have.
    inside, pending = set[Step](), [changed] if changed else []
    while pending:
        if (step := makers.get(pending.pop())) and step not in inside:
            inside.add(step)
            pending += (own for own in step.inputs if own not in kept)
    old, new = before.ops, after.ops
    ordered = [step for step in steps if step in inside]
    return [step for step in ordered if old.get(step.key) != new.get(step.key)] or ordered


def _first_changed(
    names: list[str], before: Rewritten, after: Rewritten, symptom: Symptom
) -> str | None:
    """The first value that is further off than the results may be, or else the one that is most."""
    baselines = (symptom.baselines[key] for key in symptom.wrong)
    noise = max(sizes.relative(sizes.finite(base.noise), base.exact) for base in baselines)
    excesses = {}
    for name in names:
        values = before.values[name]
        baseline = Baseline(values, sizes.finite(sizes.wide(values)).abs() * noise)
        excesses[name] = baseline.excess(after.values[name])
        if excesses[name] > symptom.line:
            return name
    return max(filter(excesses.get, names), key=excesses.__getitem__, default=None)
