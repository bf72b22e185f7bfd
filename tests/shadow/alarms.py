"""False alarms of `compare` on every op: `python -m tests.shadow.alarms`."""

import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

import closecall
from closecall.shadow.call import map_tensors
from closecall.shadow.private import has_storage
from tests.shadow import databases
from tests.shadow.native import Program


def _there_and_back(tensor: Tensor) -> Tensor:
    return tensor / 3 * 3 if tensor.is_floating_point() and has_storage(tensor) else tensor


def _verdict(program: Program) -> str:
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        return map_tensors(_there_and_back, program.function(*args, **kwargs))

    try:
        report = closecall.compare(program.function, rewritten, program.args, program.kwargs)
    except closecall.Error:
        return "error"
    gaps = report.to_dict()["unchecked"] if report.verdict == "inconclusive" else []
    if gaps and all("is empty" in gap or "is NaN or infinite" in gap for gap in gaps):
        return "nothing to compare"
    return report.verdict


def verdicts() -> dict[str, list[str]]:
    """Verdict -> the entries that get it against themselves followed by a harmless rewrite."""
    found = defaultdict(list)
    with warnings.catch_warnings(action="ignore"), databases.unseeded():
        for entry in databases.op_entries():
            if "empty" not in entry.name:
                for program in entry.programs(torch.float32, 1):
                    found[_verdict(program)].append(entry.name)
    return found


if __name__ == "__main__":
    for verdict, names in verdicts().items():
        print(verdict, len(names), *(() if verdict in ("identical", "rounding") else names))
