"""A user's own `InferenceSession`. It gives the results, and its file says what they should be."""

import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from closecall.backends.onnx.file import Level, OnnxFile
from closecall.backends.onnx.sessions import CPU, LEVELS
from closecall.types.errors import Error

# For sessions that were made from bytes: a file of those, for as long as the session lives.
_WRITTEN = weakref.WeakKeyDictionary[Any, Path]()


def file_of(session: Any) -> OnnxFile:
    level = session.get_session_options().graph_optimization_level
    names, options = session.get_providers(), session.get_provider_options()
    file = OnnxFile(
        _path_of(session),
        next((own for own in Level if LEVELS[own] == level), Level.ALL),
        providers=None if names == [CPU] else tuple((name, options[name]) for name in names),
    )
    object.__setattr__(file, "session", session)
    return file


def _path_of(session: Any) -> Path:
    """ONNX Runtime has no public way to ask a session for its model."""
    if (path := getattr(session, "_model_path", None)) and Path(path).is_file():
        return Path(path)
    if not (data := getattr(session, "_model_bytes", None)):
        raise Error(
            f"The session's model{f', {path},' if path else ''} cannot be found. Keep its file in "
            "place, or wrap the session in a function, which is judged by its outputs."
        )
    if session not in _WRITTEN:
        folder = tempfile.mkdtemp(prefix="closecall-")
        weakref.finalize(session, shutil.rmtree, folder, ignore_errors=True)
        _WRITTEN[session] = Path(folder, "session.onnx")
        _WRITTEN[session].write_bytes(data)
    return _WRITTEN[session]
