"""Rates, breakdowns and targets, as Markdown."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from benchmarks.accuracy.judges import JUDGES, Outcome

MAX_FALSE_ALARMS = 0.005  # of harmless pairs
MAX_INCONCLUSIVE = 0.02  # of all pairs
MIN_LOCATED = 0.95  # of all faults, caught or not

_FAILURES: dict[str, Callable[[Outcome], bool]] = {
    "Missed": Outcome.missed,
    "False alarms": Outcome.false_alarm,
    "Inconclusive": lambda outcome: outcome.verdict == "inconclusive",
    "Errors": lambda outcome: outcome.verdict == "error",
    "Wrong kind": lambda outcome: outcome.wrong_kind,
    "Misplaced": lambda outcome: outcome.caught and not outcome.located,
}


def missed_targets(outcomes: Sequence[Outcome]) -> list[str]:
    count = {name: sum(map(failed, outcomes)) for name, failed in _FAILURES.items()}
    faults = sum(outcome.label.fault is not None for outcome in outcomes)
    located = sum(outcome.located for outcome in outcomes)
    met = {
        "no missed fault": count["Missed"] == 0,
        "no error": count["Errors"] == 0,
        f"at most {MAX_FALSE_ALARMS:.1%} false alarms": (
            count["False alarms"] <= MAX_FALSE_ALARMS * (len(outcomes) - faults)
        ),
        f"at most {MAX_INCONCLUSIVE:.0%} inconclusive": (
            count["Inconclusive"] <= MAX_INCONCLUSIVE * len(outcomes)
        ),
        f"at least {MIN_LOCATED:.0%} located": located >= MIN_LOCATED * faults,
    }
    return [target for target in met if not met[target]]


def summarise(outcomes: Sequence[Outcome]) -> str:
    faulty = [outcome for outcome in outcomes if outcome.label.fault]
    missed = missed_targets(outcomes)
    sections = [
        _rates(outcomes),
        _breakdown("Fault", faulty, lambda outcome: [outcome.label.fault.name]),
        _breakdown("Rewrite", outcomes, lambda outcome: outcome.label.rewrites or ["none"]),
        _breakdown("Dtype", outcomes, lambda outcome: [outcome.label.dtype]),
        *_failures(outcomes),
        f"Targets missed: {'; '.join(missed)}." if missed else "Every target is met.",
    ]
    return "\n\n".join(sections)


def _rates(outcomes: Sequence[Outcome]) -> str:
    faulty = [outcome for outcome in outcomes if outcome.label.fault]
    harmless = [outcome for outcome in outcomes if not outcome.label.fault]
    rows = [
        ["Missed faults", *(_share([o.missed(judge) for o in faulty]) for judge in JUDGES)],
        ["False alarms", *(_share([o.false_alarm(judge) for o in harmless]) for judge in JUDGES)],
    ]
    for name, among in (("Inconclusive", outcomes), ("Errors", outcomes), ("Wrong kind", faulty)):
        rows.append([name, _share([*map(_FAILURES[name], among)]), "-", "-"])
    rows.append(["Located to the module", _share([o.located for o in faulty]), "-", "-"])
    return _table([f"{len(outcomes)} pairs", *JUDGES], rows)


def _breakdown(
    title: str, outcomes: Sequence[Outcome], keys: Callable[[Outcome], Iterable[str]]
) -> str:
    groups = defaultdict(list)
    for outcome in outcomes:
        for key in keys(outcome):
            groups[key].append(outcome)
    rows = []
    for key, group in sorted(groups.items()):
        wrong = [sum(o.missed(judge) or o.false_alarm(judge) for o in group) for judge in JUDGES]
        undecided = sum(o.verdict in ("inconclusive", "error") for o in group)
        misplaced = sum(map(_FAILURES["Misplaced"], group))
        rows.append([key, *map(str, (len(group), *wrong, undecided, misplaced))])
    judges = [f"{judge} wrong" for judge in JUDGES]
    return _table([title, "pairs", *judges, "no answer", "misplaced"], rows)


def _failures(outcomes: Sequence[Outcome]) -> Iterable[str]:
    for name, failed in _FAILURES.items():
        lines = [
            f"- {o.label} => {' in '.join((o.verdict, *o.places[:1]))}"
            for o in filter(failed, outcomes)
        ]
        if lines:
            yield "\n".join((f"{name}, by seed:", *lines))


def _share(flags: Sequence[bool]) -> str:
    return f"{sum(flags)} of {len(flags)} ({sum(flags) / len(flags):.1%})" if flags else "-"


def _table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(f"| {' | '.join(map(str.ljust, r, widths))} |" for r in (header, rule, *rows))
