"""Every private API of torch.distributed that closecall leans on."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_REDUCTIONS = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}


def _is_instance(value: object, module: str, kind: str) -> bool:
    """These modules take seconds to import, and a program without them has no such values."""
    return isinstance(value, getattr(sys.modules.get(f"torch.distributed.{module}"), kind, ()))


def is_dtensor(value: object) -> bool:
    return _is_instance(value, "tensor", "DTensor")


def is_pending(value: object) -> bool:
    """The result of a functional collective, which waits for it at its first use."""
    return _is_instance(value, "_functional_collectives", "AsyncCollectiveTensor")


def is_fully_sharded(module: object) -> bool:
    return _is_instance(module, "fsdp", "FSDPModule")


def local(tensor: Any) -> Tensor:
    """The plain tensor that this rank holds."""
    tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    found: Tensor = tensor.trigger_wait() if is_pending(tensor) else tensor
    return found


def working_out_shapes() -> bool:
    """DTensor runs each new op on fake tensors first."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def ranks_in(group: Any) -> list[int]:
    return dist.get_process_group_ranks(dist.ProcessGroup.unbox(group))


def reduction(op: Any, group: Any, operand: Tensor) -> str:
    """Every rank of the group must ask, for torch 2.8 tells only by reducing known numbers."""
    if op._has_method("op"):
        return _REDUCTIONS[op.op()]
    if not operand.is_floating_point():
        return "other"
    ranks = ranks_in(group)
    # The first n odd numbers add up to n squared.
    odd = operand.new_full((1,), 2 * ranks.index(dist.get_rank()) + 1, dtype=torch.float64)
    if work := work_in(torch.ops.c10d.allreduce_([odd], group, op, None)):
        work.wait()
    return {len(ranks): "avg", len(ranks) ** 2: "sum"}.get(round(odd.item()), "other")


def work_in(returned: Any) -> Any:
    """The handle in what a c10d op returned, if there is one."""
    last = returned[-1] if isinstance(returned, tuple) else returned
    return dist.Work.unbox(last) if isinstance(last, torch.ScriptObject) else None


def as_finished(returned: Any, outputs: list[Tensor]) -> Any:
    """With a handle that does nothing: some of gloo's copy the result at every `wait()`.

    https://github.com/pytorch/pytorch/pull/118911
    """
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(outputs)
    bindings: Any = torch._C._distributed_c10d
    work = bindings._create_work_from_future(future).boxed()
    return (*returned[:-1], work) if isinstance(returned, tuple) else work


def sender(work: Any) -> int:
    """Within its group, for a finished receive from any rank."""
    return int(work._source_rank())
