"""Two computations should agree and don't: is it rounding or a bug, and where does it start?"""

import importlib
from typing import TYPE_CHECKING, Any

from closecall.model.errors import Error
from closecall.model.finding import Culprit, Verdict

if TYPE_CHECKING:
    from closecall.shadow.registry import exact_rule
    from closecall.sides.distributed.spec import Distributed
    from closecall.sides.process.mxnet_side import MXNetSide as MXNetSide
    from closecall.sides.process.spec import Process
    from closecall.studies.audit import audit
    from closecall.studies.compare import assert_same, compare
    from closecall.studies.many import compare_many
    from closecall.studies.recordings import compare_recordings, record
    from closecall.studies.report import Report
    from closecall.studies.runs import compare_runs
    from closecall.studies.shrink import shrink
    from closecall.studies.stages import compare_stages
    from closecall.studies.stages.round_trips import round_trip
    from closecall.studies.state import compare_state
    from closecall.studies.sweep import sweep
    from closecall.studies.sweep.result import Sweep
    from closecall.studies.sweep.switches import switches
    from closecall.studies.training import compare_training

__all__ = [
    "Culprit",
    "Distributed",
    "Error",
    "Process",
    "Report",
    "Sweep",
    "Verdict",
    "assert_same",
    "audit",
    "compare",
    "compare_many",
    "compare_recordings",
    "compare_runs",
    "compare_stages",
    "compare_state",
    "compare_training",
    "exact_rule",
    "record",
    "round_trip",
    "shrink",
    "sweep",
    "switches",
]

# Loaded on first use, because importing torch takes seconds.
_HOMES = {
    "Distributed": "sides.distributed.spec",
    # Not in __all__: it imports MXNet, which only a worker has.
    "MXNetSide": "sides.process.mxnet_side",
    "Process": "sides.process.spec",
    "Report": "studies.report",
    "Sweep": "studies.sweep.result",
    "assert_same": "studies.compare",
    "audit": "studies.audit",
    "compare": "studies.compare",
    "compare_many": "studies.many",
    "compare_recordings": "studies.recordings",
    "compare_runs": "studies.runs",
    "compare_stages": "studies.stages",
    "compare_state": "studies.state",
    "compare_training": "studies.training",
    "exact_rule": "shadow.registry",
    "record": "studies.recordings",
    "round_trip": "studies.stages.round_trips",
    "shrink": "studies.shrink",
    "sweep": "studies.sweep",
    "switches": "studies.sweep.switches",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'closecall' has no attribute {name!r}")
    return getattr(importlib.import_module(f"closecall.{_HOMES[name]}"), name)
