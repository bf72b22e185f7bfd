"""From a `Distributed` to a side: start the ranks, and merge what each of them answers."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator

import torch.distributed as dist

from closecall.backends.distributed.merging import combining, merge_ranks
from closecall.backends.distributed.rank_group import RankGroup, start_ranks
from closecall.backends.distributed.spec import Distributed
from closecall.backends.jax.arguments import with_tensors
from closecall.backends.job import Job
from closecall.backends.process.opening import callers_flags, payloads
from closecall.types.errors import Error
from closecall.types.pieces import on_rank
from closecall.types.trace import Capability, Key, Kind, RunRequest, Side, State, Trace, Watch
from closecall.workers.packing import pack
from closecall.workers.server import Greeting


def try_open(role: str, given: object, job: Job, stack: contextlib.ExitStack) -> Side | None:
    if not isinstance(given, Distributed):
        return None
    group, greeting = stack.enter_context(ranks_of(role, given))
    options, *sent = payloads(role, given, with_tensors(job), greeting)
    roles = (f"{role} on rank {rank}" for rank in range(len(group)))
    group.call_each("start", [(own, options, pack(given.combine), *sent) for own in roles])
    return DistributedSide(group, given.combine)


@contextlib.contextmanager
def ranks_of(role: str, spec: Distributed) -> Iterator[tuple[RankGroup, Greeting]]:
    """With the process group up and the target loaded."""
    if not (dist.is_available() and dist.is_gloo_available()):
        raise Error("Distributed needs a build of torch with torch.distributed and gloo.")
    from closecall.backends.distributed.host import join_group

    with start_ranks(role, spec) as group:
        greeting, *_ = group.call("load", spec.target, "ranks", sys.path, callers_flags())
        group.call_each(
            "apply", [(join_group, group.folder, r, len(group)) for r in range(len(group))]
        )
        yield group, greeting


class DistributedSide:
    # DDP's buckets and FSDP's shards cannot change their dtype.
    capabilities = Capability.TORCH & ~Capability.WIDER_DTYPE | Capability.RANKS

    def __init__(self, group: RankGroup, combine: str) -> None:
        self._group, self._combine = group, combine
        self._states = [State()] * len(group)
        self._whole_state: State | None = None
        # The rank of each node, in the latest run that a kernel audit can refer to.
        self._node_ranks: list[int | None] = []
        self._has_run = False

    def run(self, request: RunRequest) -> Trace:
        if not self._has_run:
            # DDP regroups its buckets after one step, which changes the order of its sums.
            self._traces(RunRequest(backward=request.backward))
            self._has_run = True
        traces = self._traces(request)
        gradients = [Key(Kind.GRADIENT, name) for name in traces[0].inputs]
        combining(
            traces,
            [key for key in gradients if all(key in trace.results for trace in traces)],
            "mean" if self._combine == "cat" else self._combine,
        )
        merged = merge_ranks(traces, self._whole_state)
        self._whole_state = merged.state
        if request.watch is Watch.PINNED:
            self._node_ranks = [node.place.rank for node in merged.nodes]
        return merged

    def _traces(self, request: RunRequest) -> list[Trace]:
        requests = [(self._for_rank(request, rank),) for rank in range(len(self._group))]
        traces: list[Trace] = []
        for rank, (trace, same_state) in enumerate(self._group.call_each("run", requests)):
            self._states[rank] = trace.state = self._states[rank] if same_state else trace.state
            self._whole_state = self._whole_state if same_state else None
            traces.append(trace)
        return traces

    def _for_rank(self, request: RunRequest, rank: int) -> RunRequest:
        """The judge gives each rank's exact values under that rank's own name for the tensor."""
        names = {on_rank(name, rank): name for name in self._states[rank].tensors}
        overrides = {
            names.get(key, key) if isinstance(key, str) else key: value
            for key, value in request.exact_overrides.items()
            if key in names or isinstance(key, int)
        }
        own = (index for index, its in enumerate(self._node_ranks) if its == rank)
        audited = (local for local, index in enumerate(own) if index in request.check_kernels)
        return dataclasses.replace(
            request, exact_overrides=overrides, check_kernels=frozenset(audited)
        )
