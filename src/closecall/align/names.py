"""Bringing the candidate's tensor and module names into the reference's terms."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache

from closecall.types.errors import Error, SideError
from closecall.types.wording import some

Names = Mapping[str, str] | Callable[[str], str | None]

# Path parts that compilers and sharding or checkpoint wrappers insert anywhere in a name.
_INNER_WRAPPERS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


def unwrapped(name: str) -> str:
    parts = [part for part in name.split(".") if part not in _INNER_WRAPPERS]
    while len(parts) > 1 and parts[0] == "module":
        del parts[0]
    return ".".join(parts)


def unwrapped_module(name: str) -> str:
    """Empty for a wrapper itself, which stands for the model."""
    return unwrapped(f"{name}.weight").rpartition(".")[0]


@lru_cache(maxsize=4096)
def public_module(module: str | None) -> str | None:
    """`unwrapped_module`, with None for the model itself."""
    return unwrapped_module(module or "") or None


def pair_by_name(
    reference: Iterable[str], candidate: Iterable[str], names: Names | None = None
) -> dict[str, str]:
    """Candidate name -> reference name, for the names that both sides have."""
    reference_names, candidate_names = list(reference), list(candidate)
    if names is not None and not callable(names):
        _check_mapping(names, reference_names, candidate_names)
    free = dict.fromkeys(reference_names)
    bare = {unwrapped(name): name for name in reversed(reference_names)}
    wanted = {name: _translate(name, names) for name in candidate_names}
    pairs: dict[str, str] = {}
    # Names that the user chose go first, so that an unchanged namesake cannot take their place.
    for name in sorted(candidate_names, key=lambda name: wanted[name] == name):
        target = wanted[name] if wanted[name] in free else bare.get(unwrapped(wanted[name]))
        if target in free:
            pairs[name] = target
            del free[target]
    return {name: pairs[name] for name in candidate_names if name in pairs}


def pair_names(
    reference: list[str], candidate: list[str], names: Names | None
) -> tuple[dict[str, str], str | None]:
    """The pairs, and a note if a prefix had to be set aside to find any."""
    pairs = pair_by_name(reference, candidate, names)
    if pairs or names is not None:
        wrapped = next((new for new, old in pairs.items() if new != old), None)
        if names is None and wrapped:
            return pairs, f"Wrapper prefixes were ignored: {wrapped} is {pairs[wrapped]}."
        return pairs, None
    old, new = ([unwrapped(name) for name in side] for side in (reference, candidate))
    added, dropped = _wrapper_prefixes(new, old), _wrapper_prefixes(old, new)
    role, prefixes = ("candidate", added) if added else ("reference", dropped)
    if not prefixes:
        return pairs, None
    if len(prefixes) > 1:
        keys = some(f"--key {prefix.removesuffix('.')}" for prefix in prefixes)
        return pairs, f"The {role} holds several sets of such weights. Choose one: {keys}."
    prefix = prefixes[0]

    def translate(name: str) -> str:
        return unwrapped(name).removeprefix(prefix) if added else prefix + unwrapped(name)

    return pair_by_name(reference, candidate, translate), (
        f"The {role}'s tensors are renamed with the prefix '{prefix}', which was taken for a "
        "wrapper and ignored. load_state_dict would not ignore it."
    )


def _wrapper_prefixes(outer: list[str], inner: list[str]) -> list[str]:
    """The prefixes under which `outer` holds most of `inner`, as a wrapping module adds one."""
    wanted = set(inner)
    found: dict[str, int] = defaultdict(int)
    for name in outer:
        for at in (at + 1 for at, letter in enumerate(name) if letter == "."):
            found[name[:at]] += name[at:] in wanted
    return [prefix for prefix, hits in found.items() if 2 * hits > len(inner)]


def _translate(name: str, names: Names | None) -> str:
    if names is None:
        return name
    if callable(names):
        try:
            translated = names(name)
        except Exception as error:
            raise SideError(f"names({name!r}) raised {type(error).__name__}: {error}") from error
        if not isinstance(translated, str | None):
            raise Error(f"names({name!r}) returned {translated!r}. Return a name, or None.")
        return translated or name
    for spelling in (name, unwrapped(name)):
        parts = spelling.split(".")
        for length in range(len(parts), 0, -1):
            if (prefix := ".".join(parts[:length])) in names:
                return ".".join(filter(None, (names[prefix], *parts[length:])))
    return name


def _check_mapping(names: object, reference: list[str], candidate: list[str]) -> None:
    if not isinstance(names, Mapping):
        raise Error(f"names is a {type(names).__name__}. Give a mapping or a function.")
    for role, given, known in (
        ("candidate", names.keys(), candidate),
        ("reference", names.values(), reference),
    ):
        prefixes = {""}
        for name in (*known, *map(unwrapped, known)):
            parts = name.split(".")
            prefixes.update(".".join(parts[: length + 1]) for length in range(len(parts)))
        for name in given:
            if name not in prefixes:
                raise Error(
                    f"names mentions {name!r}, but the {role} has no such tensor or module. "
                    "Keys are the candidate's names and values the reference's."
                )


def names_that_fit(names: Mapping[str, str], tensors: Iterable[str]) -> dict[str, str]:
    """One mapping serves several candidates. Each takes the entries that it has a tensor for."""
    held = [f"{way}." for name in tensors for way in (name, unwrapped(name))]
    return {
        own: original
        for own, original in names.items()
        if not own or any(name.startswith(f"{own}.") for name in held)
    }
