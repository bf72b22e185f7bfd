"""A rewrite of the graph by ONNX Runtime that changes the result."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import onnx
from torch import Tensor

from closecall.backends.onnx.diagnosis.suspect import Suspect, blamed
from closecall.backends.onnx.file import Level
from closecall.backends.onnx.graph import Step
from closecall.backends.onnx.sessions import open_session, run_session
from closecall.backends.symptom import Outcome, Symptom, find_symptom
from closecall.judge.end_to_end import Baseline
from closecall.measure import sizes
from closecall.types.errors import Error
from closecall.types.finding import Finding
from closecall.types.trace import RunRequest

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
    step = _first_changed(suspect, level, symptom)
    what = f"the result of node {step.name}" if step else "the result"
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


def _first_changed(suspect: Suspect, level: Level, symptom: Symptom) -> Step | None:
    """The first node whose value, which keeps its name, is further off than the results may be."""
    steps = {name: step for step in suspect.runtime.model.body.steps for name in step.proto.output}
    try:
        before, after = (_values(suspect, rewriting, steps) for rewriting in (Level.NONE, level))
    except Exception:
        # ONNX Runtime cannot save every graph that it can run.
        return None
    baselines = (symptom.baselines[key] for key in symptom.wrong)
    noise = max(sizes.relative(sizes.finite(base.noise), base.exact) for base in baselines)
    for name, step in steps.items():
        if name in before and name in after:
            baseline = Baseline(before[name], sizes.finite(sizes.wide(before[name])).abs() * noise)
            if baseline.excess(after[name]) > symptom.line:
                return step
    return None


def _values(suspect: Suspect, level: Level, names: Iterable[str]) -> dict[str, Tensor]:
    """An output stops the fusions around it, so values are made outputs after the rewriting."""
    with tempfile.TemporaryDirectory(prefix="closecall-") as folder:
        path = Path(folder, "rewritten.onnx")
        open_session(suspect.file.path, level, save_to=path)
        model = onnx.load_model(path, load_external_data=False)
        made = {name for node in model.graph.node for name in node.output if name}
        hidden = made.intersection(names) - {output.name for output in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(hidden))
        path.write_bytes(model.SerializeToString())
        session = open_session(path, Level.NONE)
        named = zip(session.get_outputs(), run_session(session, suspect.feeds), strict=True)
        return {port.name: result for port, result in named if isinstance(result, Tensor)}
