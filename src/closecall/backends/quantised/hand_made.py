"""A model that quantises by its own means. `precision=` names the codes; the rest is measured."""

import functools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from closecall.align.names import Names, names_that_fit, pair_by_name
from closecall.align.weights import Relation, relate
from closecall.backends.job import Job
from closecall.backends.quantised.modules import Finds, QuantisedModules
from closecall.backends.torch.discovery import Holdings, find_roots
from closecall.quantisation.codes import NAMED, Codes
from closecall.quantisation.declared import declared_weight, guess_grid
from closecall.quantisation.grid import PER_TENSOR, Grid
from closecall.quantisation.libraries.found import Found, linear


def open_hand_made(
    role: str,
    given: object,
    job: Job,
    codes: Codes,
    originals: Mapping[str, Tensor],
    names: Names | None,
) -> QuantisedModules | None:
    """None unless some module has a quantised form of one of the `originals`."""
    if not callable(given):
        return None
    holdings = Holdings(find_roots(given))
    modules = dict(holdings.modules())
    paired = pair_by_name(originals, [f"{name}.weight".lstrip(".") for name in modules], names)
    weights: dict[str, tuple[Tensor, Tensor, Tensor | None]] = {}
    for own, namesake in paired.items():
        name, original = own.removesuffix("weight").rstrip("."), originals[namesake]
        if original.ndim > 1 and (read := _read(modules[name], original)):
            weights[name] = original, *read
    others = dict(_other_matrices(modules, originals, names))
    both = [*((original, values) for original, values, _ in weights.values()), *others.values()]
    grid = guess_grid(codes, both)
    # Activations are seldom given fewer than 8 bits, and one scale for a tensor is the coarsest.
    inputs = Grid(codes if codes.name.startswith("float8") else NAMED["int8"], PER_TENSOR)
    finds = Finds()
    for name, (_, values, bias) in weights.items():
        module, weight = modules[name], functools.partial(declared_weight, values, grid)
        found = Found(weight=weight)
        if not _is_plain(module):
            found = Found(weight=weight, inputs=inputs, forward=linear, floats={"bias": bias}.copy)
        finds[name] = module, [found]
    for (name, attribute), (_, values) in others.items():
        found = Found(weight=functools.partial(declared_weight, values, grid), attribute=attribute)
        finds.setdefault(name, (modules[name], []))[1].append(found)
    return QuantisedModules(role, given, job, holdings, finds) if finds else None


def _other_matrices(
    modules: Mapping[str, nn.Module], originals: Mapping[str, Tensor], names: Names | None
) -> Iterator[tuple[tuple[str, str], tuple[Tensor, Tensor]]]:
    """Changed ones with other names than `weight`, as in attention and recurrent layers."""
    held = {
        f"{name}.{attribute}".lstrip("."): (name, attribute, matrix)
        for name, module in modules.items()
        for attribute, matrix in module.named_parameters(recurse=False)
        if attribute != "weight" and matrix.ndim > 1 and matrix.is_floating_point()
    }
    fitting = names_that_fit(names, held) if isinstance(names, Mapping) else names
    for own, namesake in pair_by_name(originals, held, fitting).items():
        (name, attribute, matrix), original = held[own], originals[namesake]
        if matrix.shape == original.shape and relate(original, matrix) is Relation.DIFFERS:
            yield (name, attribute), (original, matrix.detach())


def _is_plain(module: nn.Module) -> bool:
    """Whether its float weight is all that can be quantised about it."""
    weight = getattr(module, "weight", None)
    if not (isinstance(weight, nn.Parameter) and weight.element_size() > 1):
        return False
    own_code = type(module).forward is not nn.Linear.forward or module._forward_pre_hooks
    return not (isinstance(module, nn.Linear) and own_code)


def _read(module: nn.Module, original: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """The weight and the bias in effect. None if the module does not quantise."""
    if _is_plain(module):
        weight = module.get_parameter("weight")
        differs = weight.shape == original.shape and relate(original, weight) is Relation.DIFFERS
        return (weight.detach(), None) if differs else None
    floats = (
        t for t in module.state_dict().values() if t.is_floating_point() and t.element_size() > 1
    )
    like = next(floats, original)
    if original.ndim != 2 or (in_effect := _in_effect(module, like, original.shape)) is None:
        return None
    values, at_zero = in_effect
    if relate(original, values) is not Relation.DIFFERS and not module._forward_pre_hooks:
        return None
    return values, at_zero if at_zero.any() else None


def _in_effect(module: nn.Module, like: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor] | None:
    """A linear layer's weight, whatever its packing: what it makes of the identity matrix."""
    rows, columns = shape
    # A large input keeps the bias from rounding the weight away, and scales without error.
    gain = 2.0**6
    identity = torch.eye(columns + 1, columns, dtype=like.dtype, device=like.device) * gain
    try:
        with torch.no_grad():
            output = module(identity)
    except (RuntimeError, TypeError, IndexError):
        return None
    if not isinstance(output, Tensor) or output.shape != (columns + 1, rows):
        return None
    bias = output[-1].clone()
    if not bias.isfinite().all():
        # A quantiser that scales each token by its largest value divides by zero here.
        held = getattr(module, "bias", None)
        bias = held.detach().to(output) if isinstance(held, Tensor) else torch.zeros_like(bias)
    return ((output[:-1] - bias) / gain).T.contiguous(), bias
