"""For a study that needs a comparison's first plain runs too, or has made them already."""

from closecall.types.trace import RunRequest, Side, Trace, Watch


class FirstRunKept:
    """A side that keeps its first plain run. If `first` is given, that is taken for it."""

    def __init__(self, side: Side, first: Trace | None = None) -> None:
        self.capabilities = side.capabilities
        self._side, self._first, self._asked = side, first, False

    @property
    def first(self) -> Trace:
        assert self._first is not None
        return self._first

    def run(self, request: RunRequest) -> Trace:
        if self._asked or request.watch is not Watch.PLAIN:
            return self._side.run(request)
        self._asked = True
        self._first = self._first or self._side.run(request)
        return self._first
