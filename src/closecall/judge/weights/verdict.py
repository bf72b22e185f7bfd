"""Judging two sets of named tensors."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from closecall.align.names import Names, pair_names
from closecall.judge.coverage import has_finite_element
from closecall.judge.pictures import illustrated_state
from closecall.judge.weights.blocks import plain
from closecall.judge.weights.common import in_common
from closecall.judge.weights.explain import explain
from closecall.judge.weights.explanation import Explanation
from closecall.judge.weights.memory import explain_ties
from closecall.judge.weights.renamed import Matching, match_values
from closecall.judge.weights.statistics import array_tables
from closecall.judge.weights.summary import Entry, is_damage, summarise
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Finding, TensorFinding, Verdict
from closecall.types.wording import count, dtype_name

Tensors = Mapping[str, Tensor]

_UNREADABLE = Explanation(
    "no values to read",
    ": meta, uninitialised, nested, a tensor subclass, or sparse and too large",
    Verdict.INCONCLUSIVE,
    "Load or dequantise those tensors, and compare again.",
)
_GIVE_NAMES = "If the new names are meant, pass names= to compare_state: candidate to reference."
_RUN_THEM = "An exporter may fold or drop weights. Run closecall.compare on the two models."


def judge_state(
    reference: Tensors,
    candidate: Tensors,
    names: Names | None = None,
    *,
    ties: bool = True,
    rewritten: bool = False,
    outputs: bool = False,
    shards: Mapping[str, str] | None = None,
) -> Finding:
    """Say what happened to each tensor. Only extra tensors go by the candidate's names.

    ties: sharing memory differently is a difference, not just a note.
    rewritten: an exporter wrote one side, so other names and layouts are no fault.
    outputs: the tensors are results of a computation, and may carry all its rounding noise.
    shards: candidate name -> the file that holds it.
    """
    # Damaged tensors overflow and hold NaN, which the tests expect.
    with torch.no_grad(), np.errstate(all="ignore"):
        old, new = _readable(reference), _readable(candidate)
        pairs, prefix_note = pair_names(list(reference), list(candidate), names)
        notes = [prefix_note] if prefix_note else []
        unreadable = {name: at for name, at in pairs.items() if name not in new or at not in old}
        for name, at in unreadable.items():
            new.pop(name, None)
            old.pop(at, None)
        matching = match_values(old, new, {name: pairs[name] for name in pairs if name in new})
        paired = {at: new[name] for name, at in matching.pairs.items()}
        explanations = explain(old, paired, outputs)
        for name, at in matching.pairs.items():
            if at not in explanations and reference[at].dtype != candidate[name].dtype:
                kind = f"stored as {dtype_name(candidate[name].dtype)}, with equal values"
                explanations[at] = Explanation(kind, verdict=Verdict.ROUNDING, difference=0.0)
        notes += _add_ties(explanations, {at: old[at] for at in old if at in paired}, paired, ties)
        _add_names(explanations, matching, rewritten)
        if rewritten:
            _allow_for_folding(explanations, matching)
        explanations |= dict.fromkeys(unreadable.values(), _UNREADABLE)

        explanations |= {
            at: Explanation("missing")
            for at in reference
            if at not in old and at not in explanations
        }
        entries = [_entry(at, tensor, explanations.get(at)) for at, tensor in reference.items()]
        entries += [
            _entry(name, tensor, matching.extra.get(name, Explanation("extra")))
            for name, tensor in candidate.items()
            if name in matching.extra or (name not in new and name not in unreadable)
        ]
        damaged = [at for at in old if at in explanations and is_damage(explanations[at])]
        files = {at: shards[name] for name, at in pairs.items() if shards and name in shards}
        finding = summarise(entries, in_common(damaged, old, paired, files), notes)
        if not any(map(has_finite_element, old.values())):
            what = "every tensor is empty, NaN or infinite, so no values were compared"
            finding = finding.covering(
                Coverage(gaps=(Gap(what, "check how it was saved"),) * bool(old))
            )
        if outputs:
            for at, tensor in paired.items():
                if at in explanations and tensor.shape == old[at].shape:
                    tables = finding.tables + array_tables(old[at], tensor)
                    finding = replace(finding, tables=tables)
        return illustrated_state(finding, old, paired)


def _readable(tensors: Tensors) -> dict[str, Tensor]:
    return {name: data for name, tensor in tensors.items() if (data := plain(tensor)) is not None}


def _entry(name: str, tensor: Tensor, explanation: Explanation | None) -> Entry:
    shapeless = tensor.is_nested or torch.nn.parameter.is_lazy(tensor)
    finding = TensorFinding(
        name=name,
        kind="state",
        verdict=explanation.verdict if explanation else Verdict.IDENTICAL,
        shape=None if shapeless else tuple(tensor.shape),
        dtype=dtype_name(tensor.dtype),
        difference=explanation.difference if explanation else 0.0,
        detail=str(explanation) if explanation else None,
    )
    return Entry(finding, explanation)


def _add_ties(
    explanations: dict[str, Explanation], old: Tensors, new: Tensors, count_them: bool
) -> list[str]:
    changes = dict(explain_ties(old, new))
    if changes and not count_them:
        name, explanation = next(iter(changes.items()))
        return [
            f"Memory is shared differently in {count(len(changes), 'tensor')} "
            f"({name}: {explanation}). "
            "That does not count here, since a copy, a cast or a file format can drop ties."
        ]
    for name, tie in changes.items():
        own = explanations.get(name)
        if own and own.verdict is Verdict.DIFFERENT:
            explanations[name] = replace(own, rest=f"{own.rest}; {tie}", rearranged=False)
        else:
            explanations[name] = replace(tie, rest=f"{tie.rest}; {own}") if own else tie
    return []


def _add_names(explanations: dict[str, Explanation], matching: Matching, rewritten: bool) -> None:
    for name in matching.renamed:
        at = matching.pairs[name]
        own = explanations.get(at)
        kind, rest = "renamed", f" to {name}"
        if own:
            kind = f"renamed and {own.kind}"
            rest = f"{own.rest}; now {name}"
        verdict = Verdict.DIFFERENT
        if rewritten:
            verdict = own.verdict if own and not own.rearranged else Verdict.IDENTICAL
        explanation = own or Explanation(kind, difference=0.0)
        advice = explanation.advice if rewritten else _GIVE_NAMES
        explanations[at] = replace(
            explanation, kind=kind, rest=rest, verdict=verdict, advice=advice
        )
    explanations |= matching.missing


def _allow_for_folding(explanations: dict[str, Explanation], matching: Matching) -> None:
    """What an exporter's folding could explain is undecided, not different."""
    doubtful = list(matching.missing)
    # A batch norm that is gone has scaled the weight before it, and moved that layer's bias.
    if any(name.endswith("running_var") for name in (*matching.missing, *matching.extra)):
        scaled = [
            name
            for name, explanation in explanations.items()
            if explanation.kind.endswith("scaled")
        ]
        weights = [name for name in scaled if name.endswith("weight")]
        doubtful += weights + [name.removesuffix("weight") + "bias" for name in weights]
    for group, names in ((explanations, doubtful), (matching.extra, list(matching.extra))):
        for name in filter(group.__contains__, names):
            group[name] = replace(group[name], verdict=Verdict.INCONCLUSIVE, advice=_RUN_THEM)
