"""What became of the tensors that only one side names: renamed, split, fused or gone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from closecall.align.weights import match_renamed
from closecall.align.weights.arrangement import Layout
from closecall.judge.weights.explanation import Explanation
from closecall.judge.weights.memory import owners
from closecall.types.wording import some


@dataclass
class Matching:
    # Candidate name -> reference name.
    pairs: dict[str, str]
    # Those of the pairs that only their values revealed.
    renamed: set[str] = field(default_factory=set)
    # Tensors without a single match, under their own side's names.
    missing: dict[str, Explanation] = field(default_factory=dict)
    extra: dict[str, Explanation] = field(default_factory=dict)


def match_values(
    reference: Mapping[str, Tensor], candidate: Mapping[str, Tensor], pairs: dict[str, str]
) -> Matching:
    matching = Matching(dict(pairs))
    paired = set(pairs.values())
    missing = {name: tensor for name, tensor in reference.items() if name not in paired}
    extra = {name: tensor for name, tensor in candidate.items() if name not in pairs}

    for match in match_renamed(missing, extra):
        old, new = match.sides
        if match.is_single:
            matching.pairs[new.names[0]] = old.names[0]
            matching.renamed.add(new.names[0])
        elif new.layout:
            rest = f" into {some(new.names)}, {_how(new.layout)}"
            matching.missing[match.name] = Explanation("split", rest, rearranged=True)
        elif old.layout:
            how = _how(old.layout)
            for turn, part in enumerate(old.names, 1):
                rest = f" into {new.names[0]}, {how}, as part {turn} of {len(old.names)}"
                matching.missing[part] = Explanation("fused", rest, rearranged=True)
        for left, taken in ((missing, old), (extra, new)):
            for name in taken.names:
                del left[name]
    for kind, left, side, explanations in (
        ("missing", missing, reference, matching.missing),
        ("extra", extra, candidate, matching.extra),
    ):
        ties = owners(side) if left else {}
        ties |= {owner: name for name, owner in ties.items()}
        for name in left:
            explanations[name] = Explanation(
                kind, f"; it is tied to {ties[name]}" if name in ties else ""
            )
    return matching


def _how(layout: Layout) -> str:
    first, turns = layout.parts[0], {group.turns for group in layout.groups}
    axes = [axis for axis in range(len(first)) if turns == {math.prod(first[:axis])}]
    how = f"along axis {axes[0]}" if axes else "interleaved"
    if len(first) < len(layout.view) and turns == {1}:
        how = "stacked"
    return how + ", transposed" * layout.is_permuted
