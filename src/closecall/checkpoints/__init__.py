"""`compare_state`: two modules, dicts or checkpoints, tensor by tensor."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import nn
from torch.export import ExportedProgram

from closecall.align.names import Names
from closecall.checkpoints.findings import combined
from closecall.checkpoints.other_files import compare_other_files
from closecall.checkpoints.parts import choose_parts
from closecall.checkpoints.quantised import describes_quantisation, quantised_finding, unpack
from closecall.checkpoints.readers import Contents, contents_of, read_path
from closecall.checkpoints.readers.contents import reading
from closecall.checkpoints.readers.gguf_files import GGUF
from closecall.checkpoints.tensors import compare_parts
from closecall.host.progress import Progress
from closecall.quantisation.libraries.found import comes_from
from closecall.report.report import Report
from closecall.types.errors import Error
from closecall.types.finding import Finding

# The function with which `save_pretrained` does that, from transformers 5 on.
_REVERT = "revert_weight_conversion"


def compare_state(
    reference: object,
    candidate: object,
    *,
    names: Names | None = None,
    key: str | tuple[str | None, str | None] | None = None,
    trust: bool = False,
) -> Report:
    """Say what happened to each tensor between two modules, dicts, arrays or checkpoints.

        print(closecall.compare_state(model, "exported/model.safetensors"))

    names: candidate name -> reference name, as a mapping (of tensors or modules) or a function.
    key: the dotted path of the part to compare, such as "ema"; or one for each side.
    trust: rebuild pickled objects by running the code that the file names.
    """
    return Report(state_finding(reference, candidate, names=names, key=key, trust=trust))


def state_finding(
    reference: object,
    candidate: object,
    *,
    names: Names | None,
    key: str | tuple[str | None, str | None] | None = None,
    trust: bool = False,
) -> Finding:
    keys = (key, key) if isinstance(key, str | None) else key
    if (
        not isinstance(keys, tuple | list)
        or [isinstance(k, str | None) for k in keys] != [True] * 2
    ):
        raise Error(f"key is {key!r}. Give one key, or a pair with one for each side.")
    with Progress() as progress:
        progress.say("reading")
        first_label, first = _open(reference, "reference", trust)
        second_label, second = _open(candidate, "candidate", trust)
        first, second = _as_saved(reference, first, second), _as_saved(candidate, second, first)
        if not any(side.tensors or side.unknown for side in (first, second)):
            raise Error("Neither side holds a tensor. Pass modules, dicts of tensors or files.")
        progress.say("comparing")

        def compared(sides: tuple[Contents, Contents]) -> list[Finding]:
            weights = unpack(*sides)
            parts = choose_parts(sides, (first_label, second_label), keys)
            if not any(weights):
                return [compare_parts(*parts, names), *compare_other_files(*parts, trust)]
            quantised = quantised_finding(parts, weights, names)
            rest, judged = compare_parts(*parts, names), {row.name for row in quantised.tensors}
            rest = replace(rest, tensors=tuple(t for t in rest.tensors if t.name not in judged))
            files = compare_other_files(*parts, trust, excused=describes_quantisation)
            return [quantised, rest, *files]

        if GGUF.name not in (first.format, second.format):
            return combined(compared((first, second)))
        from closecall.checkpoints.gguf import compare_gguf

        return compare_gguf(first, second, compared)


def _as_saved(given: object, own: Contents, other: Contents) -> Contents:
    """transformers renames and splits the weights of some models as it saves them."""
    if not (isinstance(given, nn.Module) and comes_from(given, "transformers")) or other.is_module:
        return own
    names = {".".join(keys) for keys in other.tensors}
    convert = getattr(sys.modules.get("transformers.core_model_loading"), _REVERT, None)
    if not (convert and hasattr(given, "config")) or names <= (state := given.state_dict()).keys():
        return own
    saved = convert(given, dict(state))
    return contents_of(saved) if len(names & saved.keys()) > len(names & state.keys()) else own


def _open(side: object, role: str, trust: bool) -> tuple[str, Contents]:
    if isinstance(side, str | os.PathLike):
        if not os.fspath(side):
            raise Error(f"The {role}'s path is empty. Pass a file or a folder.")
        return os.fspath(side), read_path(Path(side), trust=trust)
    holder = isinstance(side, nn.Module | Mapping | list | tuple | ExportedProgram)
    if not holder and not hasattr(side, "__array__"):
        if not callable(state_dict := getattr(side, "state_dict", None)):
            raise Error(
                f"The {role} is a {type(side).__name__}. "
                "Pass a module, a dict of tensors, an array, or the path of a checkpoint."
            )
        side = state_dict()
    with reading(f"the {role}"):
        return f"the {role}", contents_of(side)
