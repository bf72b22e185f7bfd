"""The float weight that each quantised one was made from."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from closecall.align.names import Names, names_that_fit, pair_by_name
from closecall.backends.quantised.model import Layer
from closecall.quantisation.mistakes import RELATED, cosine

# The default of every BatchNorm. Another one changes a folded weight by far less than a step.
_BATCH_NORM_EPSILON = 1e-5
# Enough elements to tell a weight from every other one.
_SAMPLE = 4096


class Originals:
    def __init__(
        self, tensors: Mapping[str, Tensor], layers: list[Layer], names: Names | None
    ) -> None:
        self._tensors = tensors
        own = [layer.weight_name for layer in layers if layer.weight_name]
        # `names` may speak of modules that are not quantised.
        fitting = names_that_fit(names, own) if isinstance(names, Mapping) else names
        self._namesakes = pair_by_name(tensors, own, fitting)

    def of(self, name: str, values: Tensor) -> tuple[str, Tensor] | None:
        """Its name in the reference, and its values in this layout. By name, or else by value."""
        namesake = self._namesakes.get(name)
        names = [namesake] if namesake else list(self._tensors)
        forms = [(name, form) for name in names for form in self._forms(name, values)]
        sample = values.flatten()[:_SAMPLE].float()

        def likeness(entry: tuple[str, Tensor]) -> float:
            return cosine(entry[1].flatten()[:_SAMPLE].to(sample), sample)

        best = max(forms, key=likeness, default=None)
        if best and likeness(best) > RELATED:
            return best
        return forms[0] if namesake and forms else None

    def folded(self, weight: Tensor, values: Tensor) -> Tensor | None:
        """The weight with a BatchNorm of the reference folded in, if that is nearer to `values`."""
        best, distance = None, (weight - values).norm() / 2
        for prefix in (
            n.removesuffix("running_var") for n in self._tensors if n.endswith("running_var")
        ):
            variance = self._tensors[f"{prefix}running_var"]
            if variance.shape == weight.shape[:1]:
                factor = (
                    self._tensors.get(f"{prefix}weight", 1.0)
                    / (variance + _BATCH_NORM_EPSILON).sqrt()
                )
                trial = weight * factor.to(weight).view(-1, *[1] * (weight.ndim - 1))
                if (trial - values).norm() < distance:
                    best, distance = trial, (trial - values).norm()
        return best

    def _forms(self, name: str, values: Tensor) -> Iterator[Tensor]:
        tensor = self._tensors[name]
        if tensor.is_floating_point() and tensor.shape == values.shape:
            yield tensor
        if tensor.is_floating_point() and tensor.ndim == 2 and tensor.T.shape == values.shape:
            yield tensor.T
