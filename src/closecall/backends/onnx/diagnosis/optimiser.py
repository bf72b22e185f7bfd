"""A rewrite of the graph by ONNX Runtime that changes the result."""

import math
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import onnx
from torch import Tensor

from closecall.backends.onnx.audit import SOUND_KERNEL, distance, magnitude
from closecall.backends.onnx.diagnosis.suspect import Suspect
from closecall.backends.onnx.file import Level
from closecall.backends.onnx.graph import Step
from closecall.backends.onnx.sessions import open_session, run_session
from closecall.types.finding import Finding
from closecall.types.precision import FLOAT32, precision_of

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

Values = dict[str, Tensor]


def blame(finding: Finding, suspect: Suspect) -> Finding | None:
    """Experiments on the outputs alone find the pass; a whole comparison confirms it."""
    sound = _outputs(suspect, Level.NONE)
    fault = _gap(sound, _outputs(suspect, Level.ALL))
    if not fault or not suspect.is_cured(level=Level.NONE):
        return None
    # Midway, on a log scale, between the fault and what harmless fusions change.
    unit = max(
        FLOAT32.roundoff, *(precision_of(tensor.dtype).roundoff for tensor in sound.values())
    )
    line = min(math.sqrt(min(fault, 1.0) * SOUND_KERNEL * unit), fault / 2)

    def shows(level: Level, passes_off: tuple[str, ...] = ()) -> bool:
        return _gap(sound, _outputs(suspect, level, passes_off)) > line

    level = next((level for level in (Level.BASIC, Level.EXTENDED) if shows(level)), Level.ALL)
    name = _needed_pass(lambda passes_off: shows(level, passes_off))
    if name and suspect.is_cured(passes_off=(name,)):
        culprit, cure = f"ONNX Runtime's pass {name}", "without that pass"
        advice = f"pass disabled_optimizers=[{name!r}] to InferenceSession"
    else:
        culprit, cure = (
            f"ONNX Runtime's optimiser, at its {level.name.lower()} level,",
            "without it",
        )
        advice = f"set the session's graph_optimization_level to {_LEVEL_BELOW[level]} or lower"
    step = _first_changed(suspect, level, sound, line)
    what = f"the result of node {step.name}" if step else "the result"
    cause = (
        f"the {suspect.role}'s graph is right, but {culprit} changes {what}; {cure} the sides agree"
    )
    return suspect.blamed(finding, step, cause, advice, lossy=None)


def _outputs(suspect: Suspect, level: Level, passes_off: tuple[str, ...] = ()) -> Values:
    return _run(suspect, suspect.file.path, level, passes_off)


def _run(suspect: Suspect, path: Path, level: Level, passes_off: tuple[str, ...] = ()) -> Values:
    """Empty if it does not run in this way."""
    try:
        session = open_session(path, level, passes_off)
        results = run_session(session, suspect.feeds)
    except Exception:
        return {}
    named = zip(session.get_outputs(), results, strict=True)
    return {port.name: result for port, result in named if isinstance(result, Tensor)}


def _gap(sound: Values, other: Values, names: Iterable[str] | None = None) -> float:
    """The largest relative difference."""
    gaps = [0.0]
    for name in (sound.keys() & other.keys()).intersection(sound if names is None else names):
        ours, theirs = sound[name], other[name]
        if error := distance(ours, theirs) if ours.shape == theirs.shape else math.inf:
            gaps.append(error / size if (size := magnitude(ours)) else math.inf)
    return max(gaps)


def _needed_pass(shows: Callable[[tuple[str, ...]], bool]) -> str | None:
    """The last of the shortest run of passes without which the fault goes."""
    if shows(_PASSES):
        return None
    too_few, enough = 0, len(_PASSES)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (middle, enough) if shows(_PASSES[:middle]) else (too_few, middle)
    return _PASSES[too_few]


def _first_changed(suspect: Suspect, level: Level, sound: Values, line: float) -> Step | None:
    """Exposing a value stops the fusions around it, so they are exposed after the rewriting."""
    steps = {name: step for step in suspect.runtime.model.body.steps for name in step.proto.output}
    with tempfile.TemporaryDirectory(prefix="closecall-") as folder:
        paths = Path(folder, "before.onnx"), Path(folder, "after.onnx")
        try:
            for path, rewriting in zip(paths, (Level.NONE, level), strict=True):
                open_session(suspect.file.path, rewriting, save_to=path)
                _expose(path, steps)
        except Exception:
            # ONNX Runtime cannot save every graph, such as one of over 2 GB.
            return None
        before, after = (_run(suspect, path, Level.NONE) for path in paths)
    if _gap(sound, after) <= line:
        return None
    return next((step for name, step in steps.items() if _gap(before, after, [name]) > line), None)


def _expose(path: Path, names: Iterable[str]) -> None:
    model = onnx.load_model(path)
    made = {name for node in model.graph.node for name in node.output if name}
    hidden = made.intersection(names) - {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(hidden))
    onnx.save_model(model, path)
