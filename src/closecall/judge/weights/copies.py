"""Tensors that hold another tensor's values."""

import itertools
from collections.abc import Mapping

from torch import Tensor

from closecall.align.weights.index import Index
from closecall.align.weights.parts import TRIED
from closecall.align.weights.relation import is_constant, same_values
from closecall.judge.weights.story import Story

_CHECK_NAMES = "Check the mapping of names in the code that converts or loads the weights."


def copy_stories(
    reference: Mapping[str, Tensor], damaged: Mapping[str, Tensor]
) -> dict[str, Story]:
    """`damaged` holds the candidate's tensors under the reference's names."""
    # Among equal sources, one that is damaged itself is the likelier.
    sizes = {tensor.numel() for tensor in damaged.values()}
    names = (name for name in (*damaged, *reference) if reference[name].numel() in sizes)
    index = Index({name: reference[name] for name in names}, damaged.values())
    stories: dict[str, Story] = {}
    for name, tensor in damaged.items():
        # Zeros and ones are everywhere, so only the other half of a swap can vouch for them.
        if name in stories or (tensor.numel() > 1 and is_constant(tensor)):
            continue
        sources = [
            source
            for source in itertools.islice(index.equal_to(tensor, reference), TRIED)
            if source != name and same_values(reference[source], tensor)
        ]
        for source in sources:
            if source in damaged and same_values(reference[name], damaged[source]):
                stories[name] = Story("swapped", f" with {source}", advice=_CHECK_NAMES)
                stories[source] = Story("swapped", f" with {name}", advice=_CHECK_NAMES)
                break
        else:
            if sources and tensor.numel() > 1:
                stories[name] = _copied(reference[name], reference[sources[0]], sources[0])
    return stories


def _copied(own: Tensor, source: Tensor, name: str) -> Story:
    shared = own.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    where = ", as if read at the wrong offset of the storage that they share" if shared else ""
    return Story("copied", f" from {name}{where}", advice=_CHECK_NAMES)
