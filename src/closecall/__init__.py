"""Two computations should agree and don't: is it rounding or a bug, and where does it start?"""

import importlib
from typing import TYPE_CHECKING, Any

from closecall.types.errors import Error
from closecall.types.finding import Culprit, Verdict

if TYPE_CHECKING:
    from closecall.backends.distributed.spec import Distributed
    from closecall.backends.dump import Dump
    from closecall.backends.mxnet.side import MXNetSide as MXNetSide
    from closecall.checkpoints import compare_state
    from closecall.comparison import assert_same, compare
    from closecall.comparison.audit import audit
    from closecall.fuzzing import fuzz
    from closecall.language_models import compare_models
    from closecall.recordings import compare_recordings, record
    from closecall.repeatability import compare_runs
    from closecall.report.report import Report
    from closecall.shadow.registry import exact_rule
    from closecall.shrinking import shrink
    from closecall.spellings import compare_many
    from closecall.stages import compare_stages
    from closecall.stages.round_trips import round_trip
    from closecall.sweeps import sweep
    from closecall.sweeps.result import Sweep
    from closecall.sweeps.switches import switches
    from closecall.training import compare_training
    from closecall.workers.spec import Process

__version__ = "0.1.0"

__all__ = [
    "Culprit",
    "Distributed",
    "Dump",
    "Error",
    "Process",
    "Report",
    "Sweep",
    "Verdict",
    "assert_same",
    "audit",
    "compare",
    "compare_many",
    "compare_models",
    "compare_recordings",
    "compare_runs",
    "compare_stages",
    "compare_state",
    "compare_training",
    "exact_rule",
    "fuzz",
    "record",
    "round_trip",
    "shrink",
    "sweep",
    "switches",
]

# Loaded on first use, because importing torch takes seconds.
_HOMES = {
    "Distributed": "backends.distributed.spec",
    "Dump": "backends.dump",
    # Not in __all__: it imports MXNet, which only a worker has.
    "MXNetSide": "backends.mxnet.side",
    "Process": "workers.spec",
    "Report": "report.report",
    "Sweep": "sweeps.result",
    "assert_same": "comparison",
    "audit": "comparison.audit",
    "compare": "comparison",
    "compare_many": "spellings",
    "compare_models": "language_models",
    "compare_recordings": "recordings",
    "compare_runs": "repeatability",
    "compare_stages": "stages",
    "compare_state": "checkpoints",
    "compare_training": "training",
    "exact_rule": "shadow.registry",
    "fuzz": "fuzzing",
    "record": "recordings",
    "round_trip": "stages.round_trips",
    "shrink": "shrinking",
    "sweep": "sweeps",
    "switches": "sweeps.switches",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'closecall' has no attribute {name!r}")
    return getattr(importlib.import_module(f"closecall.{_HOMES[name]}"), name)
