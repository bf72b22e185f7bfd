"""Finding each tensor's counterpart, by name and then by value."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from closecall.align.names import Names, pair_by_name, unwrapped
from closecall.judge.weights import regroup
from closecall.judge.weights.memory import owners
from closecall.judge.weights.story import Story
from closecall.types.wording import some


@dataclass
class Matching:
    # Candidate name -> reference name.
    pairs: dict[str, str]
    # Those of the pairs that only their values revealed.
    renamed: set[str] = field(default_factory=set)
    # Tensors without a single counterpart, under their own side's names.
    missing: dict[str, Story] = field(default_factory=dict)
    extra: dict[str, Story] = field(default_factory=dict)


def pair_names(
    reference: list[str], candidate: list[str], names: Names | None
) -> tuple[dict[str, str], str | None]:
    """The pairs, and a note if a prefix had to be set aside to find any."""
    pairs = pair_by_name(reference, candidate, names)
    if pairs or names is not None:
        wrapped = next((new for new, old in pairs.items() if new != old), None)
        if names is None and wrapped:
            return pairs, f"Wrapper prefixes were ignored: {wrapped} is {pairs[wrapped]}."
        return pairs, None
    old, new = ([unwrapped(name) for name in side] for side in (reference, candidate))
    added, dropped = regroup.wrapper_prefixes(new, old), regroup.wrapper_prefixes(old, new)
    role, prefixes = ("candidate", added) if added else ("reference", dropped)
    if not prefixes:
        return pairs, None
    if len(prefixes) > 1:
        keys = some(f"--key {prefix.removesuffix('.')}" for prefix in prefixes)
        return pairs, f"The {role} holds several sets of such weights. Choose one: {keys}."
    prefix = prefixes[0]

    def translate(name: str) -> str:
        return unwrapped(name).removeprefix(prefix) if added else prefix + unwrapped(name)

    return pair_by_name(reference, candidate, translate), (
        f"The {role}'s tensors are renamed with the prefix '{prefix}', which was taken for a "
        "wrapper and ignored. load_state_dict would not ignore it."
    )


def match_values(
    reference: Mapping[str, Tensor], candidate: Mapping[str, Tensor], pairs: dict[str, str]
) -> Matching:
    matching = Matching(dict(pairs))
    paired = set(pairs.values())
    missing = {name: tensor for name, tensor in reference.items() if name not in paired}
    extra = {name: tensor for name, tensor in candidate.items() if name not in pairs}

    def accept(found: dict[str, str]) -> None:
        matching.pairs |= found
        matching.renamed |= found.keys()
        for new, old in found.items():
            del extra[new], missing[old]

    accept(regroup.renames(missing, extra))
    for whole, parts, how in regroup.joins(missing, extra):
        matching.missing[whole] = Story("split", f" into {some(parts)}, {how}", rearranged=True)
        del missing[whole]
        for part in parts:
            del extra[part]
    for whole, parts, how in regroup.joins(extra, missing):
        del extra[whole]
        for turn, part in enumerate(parts, 1):
            rest = f" into {whole}, {how}, as part {turn} of {len(parts)}"
            matching.missing[part] = Story("fused", rest, rearranged=True)
            del missing[part]
    accept(regroup.look_alikes(missing, extra))
    for kind, left, side, stories in (
        ("missing", missing, reference, matching.missing),
        ("extra", extra, candidate, matching.extra),
    ):
        ties = owners(side) if left else {}
        ties |= {owner: name for name, owner in ties.items()}
        for name in left:
            stories[name] = Story(kind, f"; it is tied to {ties[name]}" if name in ties else "")
    return matching
