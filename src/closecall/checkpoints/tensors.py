"""Comparing the chosen parts of two sides, and recording what was left out."""

from collections.abc import Mapping
from dataclasses import replace

from closecall.align.names import Names, pair_names
from closecall.checkpoints.findings import combined
from closecall.checkpoints.objects import RUN_THEM, match_objects, object_gaps, set_aside_hidden
from closecall.checkpoints.parts import Part
from closecall.checkpoints.selection import Selection, select
from closecall.checkpoints.settings import compare_values
from closecall.judge.weights import judge_state, tied_names
from closecall.types.coverage import Coverage, Gap
from closecall.types.errors import Error
from closecall.types.finding import Finding, Verdict
from closecall.types.wording import some


def compare_parts(reference: Part, candidate: Part, names: Names | None) -> Finding:
    old, new = select(reference, candidate)
    matched = match_objects(old, new)
    outputs = _name_bare_arrays(old, new)
    pairs, _ = pair_names(list(old.tensors), list(new.tensors), names)
    set_aside_hidden(old, new, pairs, matched)
    found = len(pairs) == len(old.tensors), len(pairs) == len(new.tensors)
    notes = [*reference.contents.notes, *candidate.contents.notes]
    notes += _other_keys(old) + _other_keys(new)
    notes += _excuse_absent(old, set(pairs.values()), new, found[1])
    notes += _excuse_absent(new, set(pairs), old, found[0])
    shards = candidate.contents.shards
    finding = judge_state(
        old.tensors,
        new.tensors,
        # By now the mapping is checked, and may mention tensors that were just excused.
        pairs.get if isinstance(names, Mapping) else names,
        ties=_ties_count(old, new),
        rewritten=reference.contents.rewritten or candidate.contents.rewritten,
        outputs=outputs,
        shards={name: shards[keys] for name, keys in new.keys.items() if keys in shards},
    )
    finding = replace(finding, notes=(*finding.notes, *notes))
    unequal = [tensor.name for tensor in finding.tensors if tensor.verdict is not Verdict.IDENTICAL]
    # Two objects of one class are equal if all their parts are. A cast may mean anything.
    equal = {name for name in matched if not any(at.startswith(name) for at in unequal)}
    coverage = _coverage(old, new, equal) | _coverage(new, old, equal) | _graphs(old, new)
    settings = compare_values(old.values(), new.values(), logs=reference.chosen or candidate.chosen)
    return combined([finding, settings]).covering(coverage)


def _name_bare_arrays(old: Selection, new: Selection) -> bool:
    """Gives a lone array the name of the other side's. Returns whether both are outputs."""
    bare = [list(side.tensors) == [""] for side in (old, new)]
    if any(bare) and len(old.tensors) == len(new.tensors) == 1:
        name = next(iter(old.tensors)) or next(iter(new.tensors)) or "array"
        for side in (old, new):
            own, tensor = side.tensors.popitem()
            side.tensors, side.keys = {name: tensor}, {name: side.keys[own]}
    elif any(bare):
        single, several = (old, new) if bare[0] else (new, old)
        raise Error(
            f"There is one array in {single.part.label}, and {len(several.tensors):,} in "
            f"{several.part.label}. Choose one with --key (key= in Python): "
            f"{some(several.tensors)}."
        )
    return all(bare) and not (old.part.key and new.part.key)


def _excuse_absent(
    side: Selection, paired: set[str], other: Selection, all_found: bool
) -> list[str]:
    """Drop the tensors that the other side has no way to hold."""
    own, others = side.part.contents, other.part.contents
    unlisted, tied = [], []
    if not (own.is_module and others.is_module):
        absent = (name for name in side.tensors if name not in paired)
        unlisted = [name for name in absent if side.keys[name] in own.unlisted]
    # An exporter may have kept a tied tensor under another name.
    if not others.keeps_ties and (all_found or not others.rewritten):
        for group in tied_names(side.tensors) if len(paired) < len(side.tensors) else ():
            if not paired.isdisjoint(group):
                tied += [name for name in group if name not in paired and name not in unlisted]
    for name in (*unlisted, *tied):
        del side.tensors[name]
    reasons = (
        (unlisted, "A state_dict leaves out non-persistent buffers and constants."),
        (tied, "Each is tied to a compared tensor, which such files store once."),
    )
    return [f"Only the {side.role} has {some(names)}. {why}" for names, why in reasons if names]


def _ties_count(old: Selection, new: Selection) -> bool:
    """A dict's ties say little about a module's: `clone` and `half` drop them from a snapshot."""
    first, second = old.part.contents, new.part.contents
    if first.is_module or second.is_module:
        return first.is_module and second.is_module
    dtypes = [{tensor.dtype for tensor in side.tensors.values()} for side in (old, new)]
    return first.keeps_ties and second.keeps_ties and dtypes[0] == dtypes[1]


def _coverage(side: Selection, other: Selection, equal: set[str]) -> Coverage:
    part = side.part
    source = [f"{part.key} of {part.label}"] if part.key else []
    gaps = tuple(object_gaps(side, other, equal))
    if not side.left_out or other.part.chosen:
        return Coverage(checked=tuple(source), gaps=gaps)
    names = [".".join(entry) for entry in side.left_out]
    if other.part.depth >= part.depth:
        scope = f"Not compared: {some(names)}, which only {part.label} holds."
    else:
        scope = f"Compared with the model of {part.label} alone, not its {some(names)}."
    return Coverage(checked=tuple(source), scope=(scope,), gaps=gaps)


def _other_keys(side: Selection) -> list[str]:
    """A note on the weights that were left out, since the user may have meant them."""
    entries = [entry for entry in side.left_out if not side.is_training_state(entry)]
    keys = some(f"--key {'.'.join(entry)}" for entry in entries)
    return [f"To compare another part of {side.part.label}: {keys}."] if entries else []


def _graphs(old: Selection, new: Selection) -> Coverage:
    """Equal weights can be wired differently, and only running the two graphs can tell."""
    first, second = old.part.contents, new.part.contents
    if not (first.graph or second.graph) or any(s.part.chosen and s.part.key for s in (old, new)):
        return Coverage()
    if first.graph == second.graph:
        return Coverage(checked=("the graph",))
    if first.graph and second.graph and first.format == second.format:
        return Coverage(gaps=(Gap("the two graphs differ in their ops or arguments", RUN_THEM),))
    return Coverage(scope=("Stored tensors only, not the graph.",))
