"""The table of faults. Each edits one module in place and says what it did."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from torch import nn

Plant = Callable[[nn.Module, Random], str]


@dataclass(frozen=True)
class Fault:
    plant: Plant
    suits: Callable[[nn.Module], bool]
    verdict: str


FAULTS: dict[str, Fault] = {}


def fault(
    name: str, suits: Callable[[nn.Module], bool], verdict: str = "different"
) -> Callable[[Plant], Plant]:
    def register(plant: Plant) -> Plant:
        FAULTS[name] = Fault(plant, suits, verdict)
        return plant

    return register
