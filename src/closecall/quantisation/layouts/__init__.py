"""One file for each way to keep a quantised weight in a state dict."""

from collections.abc import Callable

from closecall.quantisation.layouts import (
    awq,
    bitsandbytes,
    compressed_tensors,
    gptq,
    quanto,
    tensor_types,
)
from closecall.quantisation.layouts.stored import Entries, Settings, Stored

# Each is given one module's entries and the checkpoint's `quantization_config`.
LAYOUTS: tuple[Callable[[Entries, Settings], Stored | None], ...] = (
    tensor_types.find,
    compressed_tensors.find,
    awq.find,
    gptq.find,
    bitsandbytes.find,
    quanto.find,
)
