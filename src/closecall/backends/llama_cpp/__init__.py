"""A GGUF file on llama.cpp. It runs in a worker, because ggml aborts on what it cannot do."""

import contextlib

from closecall.backends.files import FileKind
from closecall.backends.job import Job
from closecall.backends.llama_cpp.file import GgufFile
from closecall.backends.llama_cpp.runtime import LlamaCpp
from closecall.backends.runtime_side import RuntimeSide
from closecall.types.trace import Side

FILE_KIND = FileKind("GGUF", (".gguf",), needs=("gguf", "llama_cpp"), extra="gguf")


def try_open(role: str, given: object, job: Job, stack: contextlib.ExitStack) -> Side | None:
    file = GgufFile(path) if (path := FILE_KIND.path_of(given)) else given
    if not isinstance(file, GgufFile):
        return None
    FILE_KIND.require(role)
    return RuntimeSide(role, LlamaCpp(role, file, stack), job)
