"""The wrapper that both sides of a pair share, so that their module names agree."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Side(nn.Module):
    """A model, and the way in which it is called."""

    def __init__(self, model: nn.Module, input_names: tuple[str, ...]) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self.input_names = input_names
        self.split_at: int | None = None
        self.decode_steps = 0
        self.channels_last = False
        self.autocast: torch.dtype | None = None

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def forward(self, *inputs: Tensor) -> Tensor:
        inputs = tuple(map(self._prepare, inputs))
        with torch.autocast(
            inputs[0].device.type, self.autocast, enabled=self.autocast is not None
        ):
            if self.split_at is None:
                return self._evaluate(inputs)
            parts = zip(*(x.tensor_split([self.split_at]) for x in inputs), strict=True)
            return torch.cat([self._evaluate(part) for part in parts])

    def _prepare(self, x: Tensor) -> Tensor:
        if self.channels_last:
            x = x.contiguous(memory_format=torch.channels_last)
        return x.to(self.dtype) if x.is_floating_point() else x

    def _evaluate(self, inputs: tuple[Tensor, ...]) -> Tensor:
        named = dict(zip(self.input_names, inputs, strict=True))
        return self._decode(named) if self.decode_steps else self.model(**named)[0]

    def _decode(self, named: dict[str, Any]) -> Tensor:
        name = self.input_names[-1]
        tokens = named.pop(name)
        prefill = tokens.shape[1] - self.decode_steps
        logits = []
        for chunk in tokens.split([prefill] + [1] * self.decode_steps, dim=1):
            output = self.model(**named, **{name: chunk}, use_cache=True)
            logits.append(output.logits)
            # Its name depends on the version of transformers.
            key = "cache" if "cache" in output else "past_key_values"
            named = {key: output[key]}
            if "encoder_last_hidden_state" in output:
                named["encoder_outputs"] = (output.encoder_last_hidden_state,)
        return torch.cat(logits, dim=1)


def override_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Make `module` run `forward(module, original_forward, *args, **kwargs)`.

    A hook would run outside the module, which blurs the place. A subclass is what an edit of
    the source would give, and it survives a deep copy.
    """
    base = type(module)

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(self, base.forward.__get__(self), *args, **kwargs)

    module.__class__ = type(base.__name__, (base,), {"forward": method})
