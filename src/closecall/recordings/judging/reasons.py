"""Why two recordings cannot decide, and what to record instead."""

from typing import NamedTuple

from closecall.recordings.judging.doubts import Doubt


class Reason(NamedTuple):
    detail: str
    advice: str


FLIPPED = Reason(
    "it lies downstream of a near-tie that rounding flipped, and a recording has only the real "
    "run's choice",
    "keep the tensor that the decision is taken on, or record in a wider dtype or on other inputs",
)
UNLUCKY = Reason(
    "the candidate's error is far above the reference's, which may be small by luck",
    "keep a larger tensor that this one is computed from, and record both runs in one dtype",
)
# The first that applies is given.
_BY_DOUBT = {
    Doubt.UNSHADOWED: Reason(
        "code without a shadow lies upstream, and the gap is too near the rounding noise",
        "keep tensors, not Python numbers; give a custom op an exact_rule, or record in float32",
    ),
    Doubt.LOOSE: Reason(
        "constants that only one side has (folded weights, tables, numbers read into Python) "
        "could explain the gap, and so could a small bug",
        "fold or convert inside the recording, or use closecall.compare, which can run again",
    ),
    Doubt.NEAR: Reason(
        "inputs or weights differ in their last places, which could explain the gap, and so "
        "could a small bug",
        "load the same inputs and weights from a file in both runs, and record again",
    ),
    Doubt.NONE: Reason(
        "the gap is so small that float64's own rounding could explain it",
        "record in float32, or use closecall.compare, which can run again",
    ),
}


def reason_for(doubt: Doubt) -> Reason:
    return next(reason for kind, reason in _BY_DOUBT.items() if kind in doubt)
