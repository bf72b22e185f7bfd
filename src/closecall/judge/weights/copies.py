"""Tensors that hold another tensor's values."""

import itertools
from collections.abc import Mapping

from torch import Tensor

from closecall.align.weights.index import Index
from closecall.align.weights.parts import TRIED
from closecall.align.weights.relation import is_constant, same_values
from closecall.judge.weights.explanation import Explanation

_CHECK_NAMES = "Check the mapping of names in the code that converts or loads the weights."


def explain_copies(
    reference: Mapping[str, Tensor], damaged: Mapping[str, Tensor]
) -> dict[str, Explanation]:
    """`damaged` holds the candidate's tensors under the reference's names."""
    # Among equal sources, one that is damaged itself is the likelier.
    sizes = {tensor.numel() for tensor in damaged.values()}
    names = (name for name in (*damaged, *reference) if reference[name].numel() in sizes)
    index = Index({name: reference[name] for name in names}, damaged.values())
    explanations: dict[str, Explanation] = {}
    for name, tensor in damaged.items():
        # A constant equals many tensors by chance, so it counts only as one half of a swap.
        if name in explanations or (tensor.numel() > 1 and is_constant(tensor)):
            continue
        sources = [
            source
            for source in itertools.islice(index.equal_to(tensor, reference), TRIED)
            if source != name and same_values(reference[source], tensor)
        ]
        for source in sources:
            if source in damaged and same_values(reference[name], damaged[source]):
                explanations[name] = Explanation("swapped", f" with {source}", advice=_CHECK_NAMES)
                explanations[source] = Explanation("swapped", f" with {name}", advice=_CHECK_NAMES)
                break
        else:
            if sources and tensor.numel() > 1:
                explanations[name] = _copied(reference[name], reference[sources[0]], sources[0])
    return explanations


def _copied(own: Tensor, source: Tensor, name: str) -> Explanation:
    shared = own.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    where = ", as if read at the wrong offset of the storage that they share" if shared else ""
    return Explanation("copied", f" from {name}{where}", advice=_CHECK_NAMES)
