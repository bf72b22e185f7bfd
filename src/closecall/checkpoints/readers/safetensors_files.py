"""safetensors files.

The library parses and checks the header. The tensors are views of our read-only mapping: the
library's own is writable, which Linux refuses for a file that is larger than memory.
"""

import math

from safetensors import safe_open

from closecall.checkpoints.readers.contents import Contents, natural_order
from closecall.checkpoints.readers.raw import dtype_named, elements
from closecall.checkpoints.readers.source import Format, Source

# A file starts with the length of its header, which is JSON.
_LENGTH_BYTES = 8
_TORCH_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def _matches(source: Source) -> bool:
    length, header = source.head[:_LENGTH_BYTES], source.head[_LENGTH_BYTES:]
    return header.startswith(b"{") and (length.endswith(bytes(4)) or b'"data_offsets"' in header)


def _read(source: Source) -> Contents:
    tensors = {}
    with safe_open(source.path, "numpy") as file:
        start = _LENGTH_BYTES + int.from_bytes(source.head[:_LENGTH_BYTES], "little")
        # The library has checked that the tensors follow each other and fill the file.
        for name in file.offset_keys():
            entry = file.get_slice(name)
            code, shape = entry.get_dtype(), entry.get_shape()
            dtype = dtype_named(_TORCH_NAMES.get(code, code))
            if code == "F4":
                shape[-1] //= 2
            end = start + math.prod(shape) * dtype.itemsize
            tensors[name] = elements(source.data[start:end], dtype).view(shape)
            start = end
        metadata = file.metadata() or {}
    contents = Contents({(name,): tensors[name] for name in sorted(tensors, key=natural_order)})
    # Adapters keep settings such as their alpha here. The rest says how the file was written.
    for key, text in metadata.items():
        if key != "format" and not key.startswith("DCP_") and text not in tensors:
            contents.values["metadata", key] = text
    return contents


SAFETENSORS = Format("safetensors", (".safetensors",), _matches, _read)
