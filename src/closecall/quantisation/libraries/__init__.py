"""One file for each library that quantises torch modules. None imports it before it is met."""

from collections.abc import Callable, Iterator

from torch import nn

from closecall.quantisation.libraries import bitsandbytes, quanto, torch_ao, torchao
from closecall.quantisation.libraries.found import Found

# Each yields what it finds quantised in one module, without looking into its children.
LIBRARIES: tuple[Callable[[nn.Module], Iterator[Found]], ...] = (
    torchao.find,
    bitsandbytes.find,
    quanto.find,
    torch_ao.find,
)
