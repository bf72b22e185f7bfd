"""The search for the simplest rule that agrees with every cell that ran."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence

from closecall.sweeps.conditions.atoms import Masked, candidate_atoms
from closecall.sweeps.conditions.axes import Axis, Spot
from closecall.sweeps.conditions.rules import Atom, Rule, Term, term_cost

# What still counts as simple: about one line of text.
_MOST_TERMS, _MOST_ATOMS, _MOST_COST = 3, 5, 9.0
# Cells that a term is grown from, half-built terms that are kept at each length, and finished ones
# that are followed up. With these a fit takes a fraction of a second.
_STARTS, _BEAM, _BRANCHES = 4, 10, 2

Rules = dict[str, Rule | None]
_Partial = tuple[tuple[Masked, ...], int]


def fit_rules(axes: Sequence[Axis], outcomes: Mapping[Spot, str]) -> Rules:
    """For each outcome, the rule that holds at just its cells; None where no simple one does."""
    labels = list(dict.fromkeys(outcomes.values()))
    rules: Rules = {label: _fit(axes, outcomes, label) for label in labels}
    # What is left by simple rules may be simple only as that remainder.
    explained = {label: rule for label, rule in rules.items() if rule}
    unless = tuple(term for rule in explained.values() for term in rule.terms)
    left = {spot: label for spot, label in outcomes.items() if label not in explained}
    while explained and left:
        fits = [(label, _fit(axes, left, label)) for label in dict.fromkeys(left.values())]
        found = [(label, rule) for label, rule in fits if rule]
        if not found:
            break
        label, rule = min(found, key=lambda pair: pair[1].cost)
        rules[label] = Rule(rule.terms, unless)
        unless += rule.terms
        left = {spot: other for spot, other in left.items() if other != label}
    return _with_complement(rules)


def _with_complement(rules: Rules) -> Rules:
    """The most involved rule gives way to "all other cells", if that is shorter."""
    found = {label: rule for label, rule in rules.items() if rule and not rule.unless}
    if len(found) < max(len(rules), 2):
        return rules
    label = max(found, key=lambda label: found[label].cost)
    others = tuple(term for name, rule in found.items() if name != label for term in rule.terms)
    rest = Rule(((),), others)
    # The `not` is one more thing to read.
    return {**rules, label: rest} if rest.cost + 1 < found[label].cost else rules


def _fit(axes: Sequence[Axis], outcomes: Mapping[Spot, str], label: str) -> Rule | None:
    spots = list(outcomes)
    wanted = sum(1 << bit for bit, spot in enumerate(spots) if outcomes[spot] == label)
    search = _Search(candidate_atoms(axes, spots, wanted), wanted, len(spots))
    terms = search.cover(wanted, _MOST_TERMS, _MOST_COST)
    if terms is None:
        return None
    return Rule(tuple(_tightened(term, spots) for term in terms))


def _tightened(term: Term, spots: Sequence[Spot]) -> Term:
    """Each threshold moves to the last value at which the term was seen to hold."""
    inside = [spot for spot in spots if all(atom.holds(spot) for atom in term)]

    def tight(atom: Atom) -> Atom:
        edge = min if atom.sign == ">=" else max
        return dataclasses.replace(atom, constant=edge(map(atom.quantity.of, inside)))

    return tuple(tight(atom) if atom.is_threshold else atom for atom in term)


class _Search:
    def __init__(self, atoms: list[Masked], wanted: int, cells: int) -> None:
        self._atoms = sorted(atoms, key=lambda pair: pair[0].cost)
        self._everything = (1 << cells) - 1
        self._unwanted = self._everything & ~wanted

    def cover(self, left: int, terms: int, budget: float) -> tuple[Term, ...] | None:
        """The cheapest terms found that hold on all of `left` and on no unwanted cell."""
        if not left:
            return ()
        if not self._unwanted:
            return ((),)
        if not terms or budget < 1:
            return None
        pure: list[tuple[Term, int]] = []
        for needed in [left] if terms == 1 else _spread(left):
            if not any(mask & needed for _, mask in pure):
                pure += map(self._pruned, self._pure_terms(left, needed))
        pure.sort(key=lambda pair: (-(pair[1] & left).bit_count(), term_cost(pair[0])))
        # The widest term can be an accident of few cells, so the best value is followed up too.
        thrifty = sorted(pure, key=lambda pair: -(pair[1] & left).bit_count() / term_cost(pair[0]))
        best = None
        for term, mask in {pair[1]: pair for pair in pure[:_BRANCHES][::-1] + thrifty[:1]}.values():
            rest = self.cover(left & ~mask, terms - 1, budget - term_cost(term))
            if rest is not None and (cost := sum(map(term_cost, (term, *rest)))) <= budget:
                best, budget = (term, *rest), cost - 1e-9
        return best

    def _pure_terms(self, left: int, needed: int) -> Iterator[tuple[Masked, ...]]:
        """Terms without an unwanted cell that hold on the `needed` ones, and on many of `left`."""
        atoms = [pair for pair in self._atoms if pair[1] & needed == needed]
        beam: list[_Partial] = [((), self._everything)]
        seen, widest = set[int](), 0
        prior = left.bit_count() / (left | self._unwanted).bit_count()
        for _ in range(_MOST_ATOMS):
            grown = []
            for term, mask in beam:
                good, bad = mask & left, mask & self._unwanted
                for pair in atoms:
                    still_bad = bad & pair[1]
                    if still_bad == bad or (both := mask & pair[1]) in seen:
                        continue
                    seen.add(both)
                    hits = (good & pair[1]).bit_count()
                    if not still_bad:
                        widest = max(widest, hits)
                        yield (*term, pair)
                    elif hits > widest:
                        # Quinlan's FOIL gain: the bits saved in pointing out the cells it keeps.
                        gain = hits * math.log(hits / (hits + still_bad.bit_count()) / prior)
                        grown.append((gain, (*term, pair), both))
            beam = _most_promising(grown)

    def _pruned(self, term: tuple[Masked, ...]) -> tuple[Term, int]:
        """Without the atoms that later ones have made needless; and the cells where it holds."""
        kept = list(term)
        for pair in term[:-1]:
            others = [other for other in kept if other is not pair]
            if not _cells(others) & self._unwanted:
                kept = others
        return tuple(atom for atom, _ in kept), _cells(kept)


def _spread(cells: int) -> list[int]:
    """A few of them. The search for a small term is easily drawn away by a large one."""
    bits = [1 << bit for bit in range(cells.bit_length()) if cells >> bit & 1]
    return bits[:: -(-len(bits) // _STARTS)]


def _most_promising(grown: list[tuple[float, tuple[Masked, ...], int]]) -> list[_Partial]:
    """One of each form, or the neighbouring values of one threshold would fill the beam."""
    best: dict[frozenset[tuple[str, str]], _Partial] = {}
    for _, term, mask in sorted(grown, key=lambda entry: -entry[0]):
        best.setdefault(frozenset((a.quantity.text, a.sign) for a, _ in term), (term, mask))
        if len(best) == _BEAM:
            break
    return list(best.values())


def _cells(term: Sequence[Masked]) -> int:
    return functools.reduce(operator.and_, (mask for _, mask in term))
