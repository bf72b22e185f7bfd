"""What the damaged tensors have in common that the intact ones lack."""

import re
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor

from closecall.judge.weights.memory import storages
from closecall.types.wording import count, dtype_name, some

Tensors = Mapping[str, Tensor]


def in_common(
    damaged: list[str], reference: Tensors, candidate: Tensors, shards: Mapping[str, str]
) -> str | None:
    """`candidate` and `shards` go by the reference's names."""
    affected = set(damaged)
    if len(affected) < 2:
        return None
    for role, side in (("reference", reference), ("candidate", candidate)):
        if found := _shared_storage(affected, side, role):
            return found
    intact = [name for name in reference if name not in affected]
    if not intact:
        return None
    for trait, holds in _traits(damaged[0], reference, candidate, shards):
        if all(map(holds, damaged)) and not any(map(holds, intact)):
            return f"They, and only they, {trait}."
    if module := common_module(damaged):
        return f"All are in {module}."
    if affected == set(list(reference)[-len(affected) :]):
        return "They are the last in order, as if a loop had stopped early."
    return None


def _shared_storage(affected: set[str], side: Tensors, role: str) -> str | None:
    groups = [names for names in storages(side) if not affected.isdisjoint(names)]
    later = {name for names in groups for name in names if side[name].storage_offset()}
    # One view can be intact by chance, as a zero bias is. If most are, offsets are not the cause.
    if not affected <= later or 2 * len(affected) <= len(later):
        return None
    where = "one storage" if len(groups) == 1 else count(len(groups), "storage")
    text = f"All {len(affected):,} are views at a non-zero offset of {where} in the {role}"
    if first := [name for names in groups for name in names if name not in later]:
        text += f"; {some(first)}, at offset 0, {'is' if len(first) == 1 else 'are'} intact"
    return text + "."


def _traits(
    sample: str, reference: Tensors, candidate: Tensors, shards: Mapping[str, str]
) -> Iterator[tuple[str, Callable[[str], bool]]]:
    """Properties of one damaged tensor, the most telling first."""
    if shard := shards.get(sample):
        yield f"are in the file {shard}", lambda name: shards.get(name) == shard
    for role, side in (("reference", reference), ("candidate", candidate)):
        strided = {name for name, tensor in side.items() if not tensor.is_contiguous()}
        yield f"are not contiguous in the {role}", strided.__contains__
    dtype = reference[sample].dtype
    yield f"are {dtype_name(dtype)}", lambda name: reference[name].dtype == dtype
    parts = sample.split(".")
    for length in range(len(parts) - 1, 0, -1):
        module = ".".join(parts[:length])
        yield f"are in {module}", _matches(re.escape(f"{module}.") + ".*")
    yield "are running statistics", _matches(r"(.*\.)?(running_(mean|var)|num_batches_tracked)")
    for length in range(1, len(parts)):
        ending = ".".join(parts[-length:])
        yield f"have names that end in {ending}", _matches(r".*\." + re.escape(ending))
    for part in parts[:-1]:
        if not part.isdigit():
            yield f"are in modules named {part}", _matches(rf"(.*\.)?{re.escape(part)}\..*")
    shape = reference[sample].shape
    yield "are square matrices", lambda name: _is_square(reference[name])
    yield f"have {count(len(shape), 'dimension')}", lambda name: reference[name].dim() == len(shape)
    yield f"have the shape {list(shape)}", lambda name: reference[name].shape == shape


def _matches(pattern: str) -> Callable[[str], bool]:
    compiled = re.compile(pattern, re.DOTALL)
    return lambda name: compiled.fullmatch(name) is not None


def _is_square(tensor: Tensor) -> bool:
    return tensor.dim() == 2 and tensor.shape[0] == tensor.shape[1]


def common_module(names: list[str]) -> str:
    shared = []
    for parts in zip(*(name.split(".")[:-1] for name in names), strict=False):
        if len(set(parts)) > 1:
            break
        shared.append(parts[0])
    return ".".join(shared)
