"""The weights of two loaded models. An adapter counts as merged into its base."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from closecall.checkpoints import state_finding
from closecall.judge.summary import SUMMARIES
from closecall.language_models.loading import Model
from closecall.measure import sizes
from closecall.quantisation.libraries import LIBRARIES
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Culprit, Finding, Verdict
from closecall.types.wording import count, some

# An update explains a difference if it leaves less than this share of it.
_LEFT_OVER = 0.25
# Factors this close count as equal. Half-precision weights blur a small update.
_SAME_FACTOR = 0.05


def compare_weights(reference: Model, candidate: Model) -> Finding | None:
    """None for quantised weights and other layouts, which the judge pairs while it runs them."""
    if fault := _badly_loaded(reference, candidate):
        return fault
    if is_quantised(reference) or is_quantised(candidate):
        return None
    old, new = merged_weights(reference), merged_weights(candidate)
    if old.keys() != new.keys() and type(reference.base) is not type(candidate.base):
        return None
    finding = state_finding(old, new, names=None)
    if not finding.passed and reference.is_adapter != candidate.is_adapter:
        sides = (reference, old, new) if reference.is_adapter else (candidate, new, old)
        finding = _as_a_merge(finding, *sides)
    checked = (count(len(old), "tensor"),)
    return dataclasses.replace(
        finding, coverage=dataclasses.replace(finding.coverage, checked=checked)
    )


def is_quantised(model: Model) -> bool:
    modules = model.module.modules()
    return any(next(library(module), None) for module in modules for library in LIBRARIES)


def drawn_at_random(model: Model) -> Coverage:
    what = f"the {model.role} has no stored values for {some(sorted(model.missing))}"
    advice = "save the whole model, or name the class that it was saved from in config.json"
    return Coverage(gaps=(Gap(what, advice),) if model.missing else ())


def _badly_loaded(reference: Model, candidate: Model) -> Finding | None:
    """transformers only warns about these."""
    for own, other in ((candidate, reference), (reference, candidate)):
        if names := sorted(own.missing - other.missing):
            cause = f"the {own.role} lacks {some(names)}, which transformers fills at random"
        elif names := sorted(own.unused - other.unused):
            cause = f"only the {own.role} holds {some(names)}, which its model does not load"
        else:
            continue
        culprit = Culprit(phase="state", tensor=names[0])
        return Finding(verdict=Verdict.DIFFERENT, summary="", culprit=culprit, cause=cause)
    return None


def merged_weights(model: Model) -> dict[str, Tensor]:
    module = copy.deepcopy(model.module).merge_and_unload() if model.is_adapter else model.module
    return dict(module.state_dict())


class _Merge(NamedTuple):
    """What the other side added to a base weight, as a multiple of the adapter's update."""

    factor: float
    transposed: bool
    scaling: float

    @property
    def is_right(self) -> bool:
        return not self.transposed and abs(self.factor - 1) < _SAME_FACTOR

    def cause(self, name: str) -> str:
        if not self.factor:
            return f"the adapter was not merged: {name} is the base model's"
        how = "transposed, and " if self.transposed else ""
        known = ((1 / self.scaling, "without its scale, alpha / r"), (2, "twice"), (-1, "negated"))
        guesses = [text for value, text in known if abs(self.factor / value - 1) < _SAME_FACTOR]
        guess = f", as if merged {' or '.join(guesses)}" if guesses and not how else ""
        return f"the adapter's update to {name} was merged {how}times {self.factor:.2g}{guess}"


def _as_a_merge(
    finding: Finding, adapter: Model, right: Mapping[str, Tensor], got: Mapping[str, Tensor]
) -> Finding:
    name = finding.culprit and finding.culprit.tensor
    if name and (merge := _merge(adapter, name, right, got)) and not merge.is_right:
        return dataclasses.replace(finding, cause=merge.cause(name))
    # Stored values alone cannot tell a merge in half precision from a small change. The update can.
    undecided = [own.name for own in finding.tensors if not own.verdict.safe]
    merges = (_merge(adapter, own, right, got) for own in undecided)
    if finding.verdict is not Verdict.INCONCLUSIVE or finding.coverage.gaps or not undecided:
        return finding
    if not all(merge and merge.is_right for merge in merges):
        return finding
    return Finding(verdict=Verdict.ROUNDING, summary=SUMMARIES[Verdict.ROUNDING])


def _merge(
    adapter: Model, name: str, right: Mapping[str, Tensor], got: Mapping[str, Tensor]
) -> _Merge | None:
    layer = dict(adapter.base.named_modules()).get(name.removesuffix(".weight"))
    if not (layer and hasattr(layer, "get_base_layer") and name in right and name in got):
        return None
    base = sizes.wide(layer.get_base_layer().weight.detach())
    if got[name].shape != base.shape:
        return None
    update, added = (sizes.wide(own[name], base) - base for own in (right, got))
    scaling = next(iter(getattr(layer, "scaling", {}).values()), 1.0)
    for form, transposed in ((update, False), (update.mT, True)):
        if form.shape == added.shape:
            factor = sizes.ratio(float((added * form).sum()), sizes.norm(form) ** 2)
            if sizes.norm(added - factor * form) <= _LEFT_OVER * sizes.norm(added):
                return _Merge(factor, transposed, scaling)
    return None
