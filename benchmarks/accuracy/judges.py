"""Put one pair before closecall and before the two checks that PyTorch ships."""

import traceback
from dataclasses import dataclass

import torch
from torch._dynamo.utils import same

import closecall
from benchmarks.accuracy import measure
from benchmarks.accuracy.pairs import Label, Pair, make_pair

JUDGES = ("closecall", "assert_close", "same")
SAFE = ("identical", "rounding", "pass")
ALARMS = ("different", "imprecise", "fail")


@dataclass(frozen=True)
class Outcome:
    label: Label
    answers: dict[str, str]  # by judge: a verdict, "pass", "fail" or "error"
    places: tuple[str, ...] = ()  # the modules that closecall blamed
    report: str = ""

    def missed(self, judge: str = "closecall") -> bool:
        return self.label.fault is not None and self.answers[judge] in SAFE

    def false_alarm(self, judge: str = "closecall") -> bool:
        return self.label.fault is None and self.answers[judge] in ALARMS

    @property
    def verdict(self) -> str:
        return self.answers["closecall"]

    @property
    def caught(self) -> bool:
        return self.label.fault is not None and self.verdict in ALARMS

    @property
    def located(self) -> bool:
        if self.label.fault is None or not self.caught:
            return False
        return any(f"{place}.".startswith(f"{self.label.fault.module}.") for place in self.places)

    @property
    def wrong_kind(self) -> bool:
        """`different` for a loss of digits, or `imprecise` for other maths."""
        fault = self.label.fault
        return fault is not None and self.caught and self.verdict != fault.verdict


def prepare_process() -> None:
    # The thread count changes bits, and so which faults count.
    torch.set_num_threads(1)
    # TF32 is a real loss of digits, and a harmless rewrite can make cuDNN choose it.
    torch.backends.cudnn.allow_tf32 = False


def judge_seed(seed: int, device: str = "cpu") -> Outcome:
    pair = make_pair(seed, device)
    answers = baselines(pair)
    try:
        report = closecall.compare(pair.reference, pair.candidate, pair.inputs, loss=measure.loss)
    except Exception as error:
        # A crash is a result to count; the other pairs still have something to say.
        text = "".join(traceback.format_exception(error))
        return Outcome(pair.label, answers | {"closecall": "error"}, report=text)
    answers["closecall"] = str(report.verdict)
    return Outcome(pair.label, answers, _places(report.culprit), str(report))


def _places(culprit: closecall.Culprit | None) -> tuple[str, ...]:
    if culprit is None:
        return ()
    owner = (culprit.tensor or "").rpartition(".")[0]
    return tuple(dict.fromkeys(filter(None, (culprit.module, owner))))


def baselines(pair: Pair) -> dict[str, str]:
    """Both at their default tolerances. Where dtypes differ, they judge in the candidate's."""
    expected = measure.run(pair.reference, pair.inputs)
    actual = measure.completed(measure.run(pair.candidate, pair.inputs), expected)
    if not (measure.is_finite(expected) and measure.is_finite(actual)):
        raise RuntimeError(f"This pair overflows, so it has no right answer. {pair.label}")
    expected = {name: tensor.to(actual[name].dtype) for name, tensor in expected.items()}
    wide = measure.run_float64(pair.reference, pair.inputs, keep_casts=True)
    passed = {
        "assert_close": _is_close(actual, expected),
        "same": same(expected, actual, wide, log_error=lambda *_: None),
    }
    return {judge: "pass" if passed[judge] else "fail" for judge in passed}


def _is_close(actual: measure.Results, expected: measure.Results) -> bool:
    try:
        torch.testing.assert_close(actual, expected)
    except AssertionError:
        return False
    return True
