"""Mistakes of a converter, planted in a copy of a GGUF file of any type.

Each takes an open file and a block, and says in which module of the reference it first shows.
"""

import shutil

from closecall.checkpoints.readers.gguf_files import open_gguf


def permutation(file, block):
    """The queries are left in the other rotary layout."""
    heads = _field(file, "attention.head_count")[0]
    rows = _tensor(file, block, "attn_q", "attn_qkv")[: _field(file, "embedding_length")[0]]
    rows[:] = rows.reshape(heads, -1, 2, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape).copy()
    return rf"\.{block}\.(self_)?attn"


def epsilon(file, block):
    _field(file, "_epsilon")[0] /= 10
    return r"\.0\.(input_layernorm|ln_1)"


def rotary_base(file, block):
    _field(file, "rope.freq_base")[0] *= 1.1
    return r"\.0\.self_attn"


def norm_weight(file, block):
    _tensor(file, block, "ffn_norm")[:] *= 1.01
    return rf"\.{block}\.(post_attention_layernorm|ln_2)"


def swapped(file, block):
    """Two blocks have each other's attention output."""
    first, second = (_tensor(file, own, "attn_output") for own in (block, block + 1))
    first[:], second[:] = second.copy(), first.copy()
    return rf"\.{block}\.(self_)?attn"


FAULTS = (permutation, epsilon, rotary_base, norm_weight, swapped)


def plant(fault, source, path, block):
    """Returns a pattern for the module at fault."""
    shutil.copyfile(source, path)
    file = open_gguf(path, "r+")
    return fault(file, block)


def _field(file, ending):
    (field,) = (field for name, field in file.fields.items() if name.endswith(ending))
    return field.parts[field.data[0]]


def _tensor(file, block, *kinds):
    names = [f"blk.{block}.{kind}.weight" for kind in kinds]
    return next(tensor.data for tensor in file.tensors if tensor.name in names)
