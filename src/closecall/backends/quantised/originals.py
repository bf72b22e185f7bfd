"""The float weight that each quantised one was made from."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from closecall.align.names import Names, names_that_fit, pair_by_name, unwrapped
from closecall.backends.quantised.model import Layer
from closecall.backends.torch.discovery import Holdings, find_roots
from closecall.quantisation.mistakes import RELATED, cosine
from closecall.quantisation.smoothing import UNIFORM

# The default of every BatchNorm.
_EPSILON = 1e-5
# Enough elements to tell a weight from every other one.
_SAMPLE = 4096


class _Fold(NamedTuple):
    """What a BatchNorm makes of the layer before it: a factor for each row, and a new bias."""

    name: str
    factor: Tensor
    bias: Tensor
    # The norm's own name, and that of the weight before it.
    norm: str
    weight: str


class Originals:
    def __init__(
        self,
        given: object,
        tensors: Mapping[str, Tensor],
        layers: list[Layer],
        names: Names | None,
        keeps_norm: Callable[[str], bool],
    ) -> None:
        """`given` is the other side, and `tensors` its state."""
        self._tensors, self._folds = tensors, list(_folds(given, tensors))
        self._gone = {fold.weight: fold for fold in self._folds if not keeps_norm(fold.norm)}
        own = [layer.weight_name for layer in layers if layer.weight_name]
        # `names` may speak of modules that are not quantised.
        fitting = names_that_fit(names, own) if isinstance(names, Mapping) else names
        self._namesakes = pair_by_name(tensors, own, fitting)
        self._bare = {unwrapped(name): name for name in tensors}

    def of(self, layer: Layer, values: Tensor) -> tuple[str, Tensor] | None:
        """Its name in the reference, and its values in this layout. By name, or else by value."""
        namesake = self._namesakes.get(layer.weight_name or "")
        # An exporter renames a weight, and keeps its module's name.
        in_module = self._bare.get(f"{layer.name}.weight") if values.ndim > 1 else None
        named = [(name, form) for name in [namesake or in_module] if name
                 for form in self._forms(name, values)]  # fmt: skip
        forms = named or [(n, form) for n in self._tensors for form in self._forms(n, values)]
        if values.ndim == 1:
            forms = forms + [(f.name, f.bias) for f in self._folds if f.bias.shape == values.shape]
        sample = _sample(values)

        def misfit(entry: tuple[str, Tensor]) -> float:
            other = _sample(entry[1]).to(sample.device)
            # Vectors such as the weights of norms all point the same way.
            return float((other - sample).norm()) if values.ndim < 2 else -cosine(other, sample)

        best = min(forms, key=misfit, default=None)
        if best and cosine(_sample(best[1]).to(sample.device), sample) > RELATED:
            return best
        return named[0] if named else best if best and best[1].equal(values) else None

    def folded(self, weight: Tensor, values: Tensor) -> Tensor | None:
        """The weight with a BatchNorm of the reference folded in, if that is nearer to `values`."""
        if not (folds := [fold for fold in self._folds if fold.factor.shape == weight.shape[:1]]):
            return None
        rows, held = (tensor.reshape(len(tensor), -1).float() for tensor in (weight, values))
        energy, overlap, rest = rows.square().sum(1), (rows * held).sum(1), held.square().sum()

        def squared_distance(factor: Tensor) -> float:
            return float((factor.square() * energy - 2 * factor * overlap).sum() + rest)

        factor = min((fold.factor.to(energy) for fold in folds), key=squared_distance)
        if not 4 * squared_distance(factor) < squared_distance(factor.new_ones(())):
            return None
        return (weight * factor.view(-1, *[1] * (weight.ndim - 1))).to(weight.dtype)

    def barely_folded(self, name: str, weight: Tensor) -> Tensor | None:
        """With a norm that the quantised side has lost, and that is too near 1 to show in codes."""
        fold = self._gone.get(name)
        if fold is None or fold.factor.shape != weight.shape[:1]:
            return None
        if (fold.factor - 1).abs().max() > UNIFORM:
            return None
        return weight * fold.factor.to(weight.device).view(-1, *[1] * (weight.ndim - 1))

    def _forms(self, name: str, values: Tensor) -> Iterator[Tensor]:
        tensor = self._tensors[name]
        if tensor.is_floating_point() and tensor.shape == values.shape:
            yield tensor
        if tensor.is_floating_point() and tensor.ndim == 2 and tensor.T.shape == values.shape:
            yield tensor.T


def _sample(tensor: Tensor) -> Tensor:
    rows = math.ceil(_SAMPLE * len(tensor) / tensor.numel()) if tensor.ndim > 1 else None
    return tensor.detach()[:rows].flatten().float()


def _folds(given: object, tensors: Mapping[str, Tensor]) -> Iterator[_Fold]:
    modules = dict(Holdings(find_roots(given)).modules()) if callable(given) else {}
    names = list(tensors)
    for index, name in enumerate(names):
        if not name.endswith("running_var"):
            continue
        prefix = name.removesuffix("running_var")
        epsilon = getattr(modules.get(prefix.removesuffix(".")), "eps", _EPSILON)
        factor = tensors.get(f"{prefix}weight", 1.0) / (tensors[name].float() + epsilon).sqrt()
        bias = tensors.get(f"{prefix}bias", 0.0) - factor * tensors[f"{prefix}running_mean"]
        weight = next((n for n in reversed(names[:index]) if tensors[n].ndim > 1), "")
        yield _Fold(f"{prefix}bias", factor, bias, prefix, weight)
        # The layer before it may have a bias of its own.
        before = next((n for n in reversed(names[:index]) if not n.startswith(prefix)), "")
        if before.endswith("bias") and tensors[before].shape == bias.shape:
            yield _Fold(before, factor, bias + factor * tensors[before], prefix, weight)
