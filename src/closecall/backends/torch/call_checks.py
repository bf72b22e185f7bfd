"""Reasons to distrust a call that show only once it is over. The side then makes it again."""

import threading

from closecall.align.values import ancestors
from closecall.host.global_state import stream_position
from closecall.shadow.provenance import Provenance, Suspicion
from closecall.types.graph import Origin
from closecall.types.precision import is_float
from closecall.types.trace import Kind, Trace

# Forward and backward can each bring old tensors to light. Any more are made anew by each call.
_TIMES_TO_LEARN = 2


class CallChecks:
    def __init__(self) -> None:
        self.suspicion = Suspicion.NONE
        self.missed_the_compiler = False
        # A write through a raw pointer showed in a checksum, which cannot tell what it changed.
        self.needed_copies = self.writes_raw = False
        self._times_learnt = 0
        self._start, self._ends, self._other_threads = 0, set[int](), False
        self._streams_disturbed = False

    def note_seeded(self) -> None:
        self._start, self._other_threads = stream_position(), threading.active_count() > 1

    def note_random_streams(self) -> bool:
        """Returns whether they have advanced since they were seeded."""
        advanced = (end := stream_position()) != self._start
        # Other threads draw from the same streams. An undisturbed call always ends alike.
        self._streams_disturbed = self._other_threads and advanced and end not in self._ends
        self._ends.add(end)
        return advanced

    def accept(self, trace: Trace, provenance: Provenance) -> bool:
        """Call this once the side has been restored."""
        survivors = provenance.learn_from_survivors()
        self.writes_raw |= self.needed_copies
        if self._streams_disturbed or self.missed_the_compiler or self.needed_copies:
            return False
        if not trace.nodes:
            return True
        if survivors and self._times_learnt < _TIMES_TO_LEARN:
            self._times_learnt += 1
            return False
        earlier, self.suspicion = self.suspicion, max(self.suspicion, _suspicion(trace, provenance))
        return self.suspicion is earlier


def _suspicion(trace: Trace, provenance: Provenance) -> Suspicion:
    """Only where it would change what some tensor is taken for."""
    if not provenance.has_constants:
        return Suspicion.NONE
    outputs = [result for key, result in trace.results.items() if key.kind is Kind.OUTPUT]
    ends = [result.node for result in outputs if result.node is not None]
    sources = [trace.nodes[index] for index in ancestors(trace.nodes, ends)]
    # A float that Python has taken is followed by the run with exact decisions.
    if not provenance.read_a_float and any(
        n.origin is Origin.CONSTANT and not n.name for n in sources
    ):
        computed = any(node.from_input or node.live for node in sources)
        copied = all(n.origin in (Origin.CONSTANT, Origin.VIEW, Origin.MOVED) for n in sources)
        floats = any(is_float(result.real) for result in outputs)
        if not computed and (trace.inputs or copied) and (floats or trace.inputs):
            return Suspicion.OUTPUTS_UNEXPLAINED
    used = {node.name for node in sources if node.origin is Origin.INPUT}
    unused = provenance.took_on_trust and trace.inputs.keys() - used
    return Suspicion.INPUTS_READ if unused else Suspicion.NONE
