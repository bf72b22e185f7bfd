"""The worker: it loads the target, builds the side, and answers calls until its pipe closes."""

import contextlib
import importlib
import pickle
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from closecall.types.errors import Error, SideError
from closecall.workers import pipes
from closecall.workers.packing import own_modules, pack_message, unpack_message

_HOSTS = {"torch": "process.torch_host", "numpy": "process.array_host", "ranks": "distributed.host"}
# A script that compares against itself would otherwise start workers without end.
loading_target = False


class Greeting(NamedTuple):
    python: tuple[int, int]
    # The user's modules that are loaded there, with their files.
    modules: dict[str, str]


class Failure(NamedTuple):
    message: str
    # The side raised, and the worker can go on.
    from_side: bool


def serve(requests: int, replies: int) -> None:
    server = _Server()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pipes.send(replies, server.answer(pipes.receive(requests)))


@contextlib.contextmanager
def user_code(what: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise SideError(f"{what} raised {type(error).__name__}: {error}") from error


class _Server:
    def __init__(self) -> None:
        self._host: Any = None

    def answer(self, message: list[bytearray]) -> list[bytes | memoryview]:
        try:
            method, arguments = unpack_message(message)
            owner = self if self._host is None or method in ("apply", "start") else self._host
            return pack_message(getattr(owner, method)(*arguments))
        except Error as error:
            if isinstance(error, SideError) and error.__cause__:
                _print_user_frames(error.__cause__)
            return pack_message(Failure(str(error), isinstance(error, SideError)))
        except Exception as error:
            traceback.print_exc()
            return pack_message(
                Failure(f"The worker failed: {type(error).__name__}: {error}", False)
            )

    def apply(self, function: Callable[..., Any], *arguments: object) -> Any:
        return function(*arguments)

    def load(self, target: str, arrays: str, path: list[str], flags: bytes | None) -> Greeting:
        sys.path += [entry for entry in path if entry not in sys.path]
        file, _, self._name = target.rpartition(":")
        try:
            self._hosts = importlib.import_module(f"closecall.backends.{_HOSTS[arrays]}")
        except ImportError as error:
            raise Error(
                f'arrays="{arrays}" needs torch 2.8 or newer in {sys.executable}: {error}. '
                'For a side that works on NumPy arrays, pass arrays="numpy".'
            ) from error
        if flags:
            # Before the target runs, so that its own settings win.
            importlib.import_module("closecall.host.flags").apply_flags(pickle.loads(flags))
        self._factory: Any = getattr(_load_file(Path(file)), self._name, None)
        if not callable(self._factory):
            raise Error(f"{file} defines no function {self._name}. Name one that returns the side.")
        return Greeting(sys.version_info[:2], own_modules())

    def start(self, role: str, options: bytes, *payloads: bytes) -> Any:
        with user_code(f"Unpacking what was sent to the {role}"):
            keywords, *job = map(pickle.loads, (options, *payloads))
        with user_code(f"The {role}'s factory {self._name}()"):
            side = self._factory(**keywords)
        if side is None:
            raise Error(f"The {role}'s factory {self._name}() returned None. Return the side.")
        self._host = self._hosts.Host(role, side, *job)
        return self._host.describe()


def _load_file(file: Path) -> types.ModuleType:
    global loading_target
    # Under its own name if that is free, so that its classes are the ones that the caller sends.
    taken = file.stem in sys.modules or file.stem in sys.stdlib_module_names
    module = types.ModuleType("closecall_target" if taken else file.stem)
    module.__file__ = str(file)
    sys.path.insert(0, str(file.parent))
    sys.modules[module.__name__] = module
    loading_target = True
    with user_code(f"Loading {file}"):
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    loading_target = False
    return module


def _print_user_frames(error: BaseException) -> None:
    own = (str(Path(__file__).parents[1]), "<frozen", contextlib.__file__)
    frames = traceback.extract_tb(error.__traceback__)
    traceback.print_list([frame for frame in frames if not frame.filename.startswith(own)])
