"""Whether torch.compile ran the source in place of compiled code, so that nothing was tested.

A graph break is no fallback: it is how that program compiles.
"""

import contextlib
import cProfile
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from closecall.backends.compile import private
from closecall.shadow.escapes import is_uncompiled
from closecall.types.coverage import Coverage, Gap
from closecall.types.roles import REFERENCE, ROLES
from closecall.types.wording import some

# Dynamo gives up on a function once, and runs its source without a word ever after.
_GIVEN_UP: dict[private.CodeKey, str] = {}


@dataclass
class Compilation:
    # The side called something that torch.compile returned.
    entered: bool = False
    # The compiler was first imported during the call, too late to be watched.
    unwatched: bool = False
    gap: Gap | None = None


@contextlib.contextmanager
def noticing_fallbacks(role: str) -> Iterator[Compilation]:
    """The result is filled in when the block ends."""
    found = Compilation()
    if not private.is_loaded():
        yield found
        found.unwatched = private.is_loaded()
        return
    _GIVEN_UP.update(private.failed_compilations())
    earlier, outer_switch = dict(_GIVEN_UP), private.switched_off()
    switches: set[str | None] = set()
    calls: list[_Calls] = []

    with contextlib.ExitStack() as stack:

        def on_entry() -> None:
            switches.add(private.switched_off())
            if earlier and not calls:
                calls.append(stack.enter_context(_Calls()))

        stack.enter_context(private.without_default_recompile_limit())
        usage = stack.enter_context(private.noticing_compiled_code(on_entry))
        yield found

    found.entered = usage.entered
    _GIVEN_UP.update(private.failed_compilations())
    ran = {key for record in calls for key in map(private.code_key, record.codes())}
    fell_back = {key: why for key, why in _GIVEN_UP.items() if key in ran or key not in earlier}
    # A reference that switches the compiler off by itself is meant to be the eager one.
    deliberate = role == ROLES[REFERENCE] and not outer_switch and any(switches)
    if is_uncompiled() or deliberate:
        return
    if switch := next(filter(None, switches), None) or _disabled_by_variable(role):
        what = f"the {role} ran uncompiled: {switch} switches torch.compile off"
        found.gap = Gap(what, f"compare without {switch}")
    elif usage.entered and fell_back:
        names = some(dict.fromkeys(name for _, _, name in fell_back))
        what = f"torch.compile ran {names} of the {role} uncompiled: {min(fell_back.values())}"
        found.gap = Gap(what, "remove the cause, and call torch.compiler.reset() first")
    elif usage.entered and not usage.ran_a_graph:
        what = f"the {role} ran uncompiled: torch.compile made no graph for this call"
        advice = "look for suppress_errors, a compiler stance or a used-up recompile limit"
        found.gap = Gap(what, advice)


def _disabled_by_variable(role: str) -> str | None:
    """Under it torch.compile returns its argument, so only the process shows that it was called."""
    disabled = os.environ.get("TORCHDYNAMO_DISABLE") == "1" and private.compile_was_called()
    return "TORCHDYNAMO_DISABLE=1" if disabled and role != ROLES[REFERENCE] else None


def unscripted(reference: object, candidate: object) -> Coverage:
    """Under PYTORCH_JIT=0, `torch.jit.script` and `torch.jit.trace` return their argument."""
    if reference is not candidate or os.environ.get("PYTORCH_JIT") not in ("0", "false", "no"):
        return Coverage()
    what = "both sides are one object: PYTORCH_JIT=0 switches TorchScript off"
    return Coverage(gaps=(Gap(what, "compare without PYTORCH_JIT=0"),))


class _Calls(cProfile.Profile):
    """The code that runs. Compiled code is a rewritten copy, so the original is not among it.

    A profiler written in Python would itself be compiled.
    """

    def __enter__(self) -> "_Calls":
        self._outer = sys.getprofile()
        # From Python 3.12 on, it refuses to run beside another profiler.
        with contextlib.suppress(ValueError):
            self.enable(subcalls=False, builtins=False)
        return self

    def __exit__(self, *error: object) -> None:
        self.disable()
        if isinstance(self._outer, cProfile.Profile):
            self._outer.enable()
        else:
            sys.setprofile(self._outer)

    def codes(self) -> Iterator[CodeType]:
        codes = (entry.code for entry in self.getstats())
        return (c for c in codes if isinstance(c, CodeType) and not private.is_rewritten(c))
