"""Telling weights from what a trainer saves beside them."""

import re

from closecall.checkpoints.readers.contents import Contents, Keys

_NAME = re.compile(
    r"(.*_)?(opt|optim|optimi[sz]ers?|schedulers?|scaler|amp|rng|random_states?|callbacks|loops"
    r"|epochs?|steps?|iter|iteration|loss|losses|best|metrics|history|args|config|cfg|hparams"
    r"|hyper_parameters)([_0-9][^.]*)?",
    re.IGNORECASE,
)
# Under these names even a `weight` is no part of the model: it is a moment, or weights classes.
_CERTAIN_NAME = re.compile(r".*optimi[sz]er.*|opt(im)?_state.*|criterion|loss(_fn)?", re.IGNORECASE)


def is_training_state(side: Contents, name: str, tensors: list[Keys]) -> bool:
    """Whether the entry `name`, which holds `tensors`, is an optimizer, a counter or the like."""
    # An optimizer shows by its layout, whatever it is called.
    if tensors and (*tensors[0][:-3], "param_groups", "0", "lr") in side.values:
        return len(tensors[0]) > 3
    leaf = name.rpartition(".")[2]
    if _CERTAIN_NAME.fullmatch(leaf):
        return True
    # best_model and step_embedding are weights, although their names sound like a trainer's.
    weights = any(keys[-1].endswith(("weight", "bias", "kernel")) for keys in tensors)
    return not weights and _NAME.fullmatch(leaf) is not None
