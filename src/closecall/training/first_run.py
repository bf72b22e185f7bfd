"""The judge must rule on the results that training really gave, not on a repeat of them."""

from collections.abc import Mapping

from torch import Tensor

from closecall.types.bits import same_bits
from closecall.types.trace import Key, Result, RunRequest, Side, Trace


class FirstRunFromTraining:
    """A side whose first run, which is always a plain one, has the given results."""

    def __init__(self, side: Side, results: Mapping[Key, Tensor]) -> None:
        self.capabilities = side.capabilities
        self._side, self._results = side, results
        # Whether that run gave the same bits by itself.
        self.repeats = True

    def run(self, request: RunRequest) -> Trace:
        trace = self._side.run(request)
        for key in self._results.keys() & trace.results.keys():
            if not same_bits(self._results[key], trace.results[key].real):
                trace.results[key], self.repeats = Result(self._results[key]), False
        self._results = {}
        return trace
