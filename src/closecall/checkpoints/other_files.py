"""The files that lie beside the weights in two folders."""

import filecmp
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from closecall.align.names import unwrapped
from closecall.checkpoints.findings import of_coverage
from closecall.checkpoints.parts import WHOLE, Part, choose_parts
from closecall.checkpoints.readers import read_path
from closecall.checkpoints.readers.contents import Keys, OtherFile, reading
from closecall.checkpoints.settings_files import compare_settings
from closecall.checkpoints.tensors import compare_parts
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Finding
from closecall.types.wording import count, dtype_name, some

# A file of an unknown kind that is larger than this, or has such a suffix, may hold weights.
_LARGE_BYTES = 2**20
_BINARY = (".bin", ".gguf", ".pb", ".tflite", ".pkl", ".dat", ".zip", ".gz", ".tar", ".zst", ".xz")
_COMPARE_ALONE = "Compare those files by other means, or pass the weights' own files."

Files = dict[str, OtherFile]


def compare_other_files(
    reference: Part, candidate: Part, trust: bool, excused: Callable[[Keys], bool] = lambda _: False
) -> Iterator[Finding]:
    """`excused` picks the settings that may differ."""
    old, new = _files(reference), _files(candidate)
    shared = [name for name in old if name in new]
    yield of_coverage(Coverage(checked=(count(len(shared), "other file"),) if shared else ()))
    settings = [
        {
            name: file.path
            for name, file in own.items()
            if file.kind == "settings" and (name in shared or not file.optional)
        }
        for own in (old, new)
    ]
    if all(settings):
        dtypes = _dtypes(reference), _dtypes(candidate)
        yield compare_settings(settings[0], settings[1], dtypes, excused)
    for part, own, held in zip((reference, candidate), (old, new), settings, strict=True):
        if held and not all(settings):
            scope = f"Weights only: just {part.label} has settings ({some(held)})."
            yield of_coverage(Coverage(scope=(scope,)))
        alone = {name: own[name] for name in own if name not in shared and name not in held}
        yield of_coverage(_on_one_side(part, alone))
    yield of_coverage(_wrapped_names(reference, candidate))
    differing = [
        name for name in shared if old[name].kind != "settings" and not _equal(old[name], new[name])
    ]
    unknown = [name for name in differing if "unknown" in (old[name].kind, new[name].kind)]
    if unknown:
        gap = Gap(f"{some(unknown)}: not equal, and in no format that is read", _COMPARE_ALONE)
        yield of_coverage(Coverage(gaps=(gap,)))
    for name in differing:
        if name not in unknown:
            yield _compare_weights(name, old[name], new[name], trust)


def _wrapped_names(*parts: Part) -> Coverage:
    """Elsewhere a wrapper's prefix means nothing. `from_pretrained` finds no weight under it."""
    wrapped = [
        [name for keys in part.contents.tensors if unwrapped(name := ".".join(keys)) != name]
        for part in parts
    ]
    gaps = (
        Gap(
            f"{part.label} stores {names[0]}, under which from_pretrained would not find it",
            "save the model without its wrapper, or pass the weights' own files",
        )
        for part, names in zip(parts, wrapped, strict=True)
        if names and not all(wrapped) and "config.json" in _files(part)
    )
    return Coverage(gaps=tuple(gaps))


def _files(part: Part) -> Files:
    """With a key, only the files in the subfolder that it names."""
    files = part.contents.other_files
    if not (part.chosen and part.key):
        return files
    folder = f"{part.key}/"
    return {name[len(folder) :]: files[name] for name in files if name.startswith(folder)}


def _dtypes(part: Part) -> set[str]:
    return {dtype_name(tensor.dtype) for tensor in part.contents.tensors.values()}


def _equal(first: OtherFile, second: OtherFile) -> bool:
    # It remembers its answers by size and time, which a quick rewrite leaves as they were.
    filecmp.clear_cache()
    with reading(first.path):
        return filecmp.cmp(first.path, second.path, shallow=False)


def _on_one_side(part: Part, files: Files) -> Coverage:
    with reading(part.label):
        doubtful = [
            name
            for name, file in files.items()
            if not file.optional
            and (
                file.kind == "weights"
                or name.lower().endswith(_BINARY)
                or file.path.stat().st_size >= _LARGE_BYTES
            )
        ]
    gap = Gap(f"only {part.label} has {some(doubtful)}, which may hold weights", _COMPARE_ALONE)
    rest = [name for name, file in files.items() if not file.optional and name not in doubtful]
    # Many files in one subfolder take one name.
    folders = Counter(PurePosixPath(name).parent for name in files if "/" in name)
    state = dict.fromkeys(
        f"{PurePosixPath(name).parent}/*" if folders[PurePosixPath(name).parent] > 2 else name
        for name, file in files.items()
        if file.optional
    )
    return Coverage(
        scope=(f"Not compared: {some(state)}, which only {part.label} holds.",) if state else (),
        skipped=(f"{some(rest)}: only in {part.label}",) if rest else (),
        gaps=(gap,) if doubtful else (),
    )


def _compare_weights(name: str, reference: OtherFile, candidate: OtherFile, trust: bool) -> Finding:
    """Training state, or another form of the model. Its tensors go by the file's name."""
    old, new = (
        read_path(file.path, trust=trust, may_be_empty=True) for file in (reference, candidate)
    )
    parts = choose_parts((old, new), (str(reference.path), str(candidate.path)), (WHOLE, WHOLE))
    finding = compare_parts(*parts, None)
    if culprit := finding.culprit:
        culprit = replace(culprit, tensor=f"{name}: {culprit.tensor}")
    return replace(
        finding,
        summary=f"{name}: {finding.summary}" if culprit else finding.summary,
        culprit=culprit,
        cause=finding.cause and f"In {name}, {finding.cause}",
        coverage=replace(finding.coverage, checked=()),
        tensors=tuple(replace(one, name=f"{name}: {one.name}") for one in finding.tensors),
    )
