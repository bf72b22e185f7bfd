"""The judge must rule on the results that training really gave, not on a repeat of them."""

from collections.abc import Mapping

from torch import Tensor

from closecall.types.bits import same_bits
from closecall.types.trace import Key, Result, RunRequest, Side, Trace, Watch


class AsTrained:
    """A side whose plain runs have the given results, where its first one does not repeat them."""

    def __init__(self, side: Side, results: Mapping[Key, Tensor]) -> None:
        self.capabilities = side.capabilities
        self._side, self._results = side, results
        self._unrepeated: dict[Key, Result] | None = None

    @property
    def repeats(self) -> bool:
        return not self._unrepeated

    def run(self, request: RunRequest) -> Trace:
        trace = self._side.run(request)
        if request.watch is not Watch.PLAIN or request.dispatched or request.input_perturbation:
            return trace
        if self._unrepeated is None:
            self._unrepeated = {
                key: Result(real)
                for key, real in self._results.items()
                if key in trace.results and not same_bits(real, trace.results[key].real)
            }
        trace.results |= {key: r for key, r in self._unrepeated.items() if key in trace.results}
        return trace
