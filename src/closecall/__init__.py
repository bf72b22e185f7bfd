"""Two computations should agree and don't: is it rounding or a bug, and where does it start?"""

import importlib
from typing import TYPE_CHECKING, Any

from closecall.model.errors import Error
from closecall.model.finding import Culprit, Verdict

if TYPE_CHECKING:
    from closecall.shadow.registry import exact_rule
    from closecall.sides.process.mxnet_side import MXNetSide as MXNetSide
    from closecall.sides.process.spec import Process
    from closecall.studies.audit import audit
    from closecall.studies.compare import assert_same, compare
    from closecall.studies.report import Report
    from closecall.studies.state import compare_state

__all__ = [
    "Culprit",
    "Error",
    "Process",
    "Report",
    "Verdict",
    "assert_same",
    "audit",
    "compare",
    "compare_state",
    "exact_rule",
]

# Loaded on first use, because importing torch takes seconds.
_HOMES = {
    # Not in __all__: it imports MXNet, which only a worker has.
    "MXNetSide": "sides.process.mxnet_side",
    "Process": "sides.process.spec",
    "Report": "studies.report",
    "assert_same": "studies.compare",
    "audit": "studies.audit",
    "compare": "studies.compare",
    "compare_state": "studies.state",
    "exact_rule": "shadow.registry",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'closecall' has no attribute {name!r}")
    return getattr(importlib.import_module(f"closecall.{_HOMES[name]}"), name)
