"""In the worker: llama.cpp on its default settings, as a side on NumPy arrays."""

import ctypes
from typing import Any

import llama_cpp
import numpy as np

from closecall.types.errors import Error
from closecall.workers.packing import Array

_LOG_ERROR = 4
# ggml's numbers for the types that values are read in.
_F32, _F16, _BF16 = 0, 1, 30
_HALF = {_F16: "float16", _BF16: "bfloat16"}
# These only rearrange what an earlier op has made.
_MOVES = frozenset({"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE", "CONT", "CPY", "SET_ROWS"})
# These round to float16 inside, whatever their operands are: GELU is looked up in a table.
_HALF_INSIDE = frozenset({"FLASH_ATTN_EXT", "GELU", "GELU_QUICK", "GEGLU", "GEGLU_QUICK"})


class _Tensor(ctypes.Structure):
    """The start of `struct ggml_tensor`, for whose fields ggml has no accessors."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
        ("op", ctypes.c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", ctypes.c_void_p * 10),
    )


def _ggml(name: str, result: Any, *arguments: Any) -> Any:
    """The bindings leave these out. libllama is linked to the library that has them."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp.llama_cpp._lib))


_op_of = _ggml("ggml_op_desc", ctypes.c_char_p, ctypes.c_void_p)
_name_of = _ggml("ggml_get_name", ctypes.c_char_p, ctypes.c_void_p)
_bytes_of = _ggml("ggml_nbytes", ctypes.c_size_t, ctypes.c_void_p)
_count_of = _ggml("ggml_nelements", ctypes.c_int64, ctypes.c_void_p)
_is_quantised = _ggml("ggml_is_quantized", ctypes.c_bool, ctypes.c_int)
_copy_out = _ggml("ggml_backend_tensor_get", None, *[ctypes.c_void_p] * 2, *[ctypes.c_size_t] * 2)


class Engine:
    def __init__(self, path: str, threads: int) -> None:
        self._path, self._threads, self._errors = path, threads, list[str]()
        self._on_log = llama_cpp.llama_log_callback(self._log)
        llama_cpp.llama_log_set(self._on_log, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        settings = llama_cpp.llama_model_default_params()
        self._model = llama_cpp.llama_model_load_from_file(path.encode(), settings)
        if not self._model:
            raise self._refusal("load", "Download or convert it again, or update llama-cpp-python.")
        self._words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    def __call__(self, ids: Array) -> Array:
        rows = [self._decode(row, None) for row in np.atleast_2d(ids)]
        return np.stack(rows).reshape(*ids.shape, -1)

    def intermediates(self, ids: Array) -> dict[str, Any]:
        """The last one is the logits."""
        readers = [_Reader() for _ in np.atleast_2d(ids)]
        rows = [self._decode(*pair) for pair in zip(np.atleast_2d(ids), readers, strict=True)]
        found = {
            key: {**entry, "value": np.stack([reader.taps[key]["value"] for reader in readers])}
            for key, entry in readers[0].taps.items()
        }
        return {**found, "logits": np.stack(rows).reshape(*ids.shape, -1)}

    def _decode(self, ids: Array, reader: "_Reader | None") -> Array:
        if not 0 <= ids.min() <= ids.max() < self._words:
            raise Error(f"{self._path} has {self._words} tokens, and the ids lie outside of them.")
        settings = llama_cpp.llama_context_default_params()
        # In one piece, so that each intermediate holds every token.
        settings.n_ctx = settings.n_batch = settings.n_ubatch = max(len(ids), settings.n_ubatch)
        settings.n_threads = settings.n_threads_batch = self._threads
        if reader:
            settings.cb_eval = llama_cpp.ggml_backend_sched_eval_callback(reader.visit)
        if not (context := llama_cpp.llama_init_from_model(self._model, settings)):
            raise self._refusal("set up", "Try fewer tokens.")
        batch = llama_cpp.llama_batch_init(len(ids), 0, 1)
        try:
            batch.n_tokens = len(ids)
            for position, token in enumerate(ids.tolist()):
                batch.token[position], batch.pos[position] = token, position
                batch.n_seq_id[position], batch.seq_id[position][0] = 1, 0
                batch.logits[position] = True
            failed = llama_cpp.llama_decode(context, batch)
            if failed or not (logits := llama_cpp.llama_get_logits(context)):
                raise self._refusal("run", "Only models that give logits can be compared.")
            return np.ctypeslib.as_array(logits, (len(ids), self._words)).copy()
        finally:
            llama_cpp.llama_batch_free(batch)
            llama_cpp.llama_free(context)

    def _log(self, level: int, text: bytes, _: object) -> None:
        if level == _LOG_ERROR:
            self._errors.append(text.decode(errors="replace").strip())

    def _refusal(self, verb: str, way_out: str) -> Error:
        reason = self._errors[0] if self._errors else "it gives no reason"
        return Error(f"llama.cpp cannot {verb} {self._path}: {reason}. {way_out}")


class _Reader:
    """ggml shows it each node twice: to ask whether it is wanted, and once it is computed."""

    def __init__(self) -> None:
        self.taps: dict[str, dict[str, Any]] = {}
        # By a node's address: the taps that its values come from.
        self._origins: dict[int, tuple[str, ...]] = {}

    def visit(self, address: int, ask: bool, _: object) -> bool:
        tensor, op = _Tensor.from_address(address), _op_of(address).decode()
        sources = [source for source in tensor.src if source]
        inputs = tuple(dict.fromkeys(k for s in sources for k in self._origins.get(s, ())))
        if ask:
            self._origins[address] = inputs
            # A part of a fused product is a value of its own.
            is_part = op == "VIEW" and bool(inputs) and _count_of(address) < _count_of(sources[0])
            readable = tensor.type in (_F32, _F16) and _count_of(address) > 0
            return readable and (op not in _MOVES or is_part)
        types = [_Tensor.from_address(source).type for source in (address, *sources)]
        halves = [_HALF[kind] for kind in types if kind in _HALF]
        quantised = any(map(_is_quantised, types))
        # The activations that meet a quantised weight become int8, with float16 scales.
        half_inside = op in _HALF_INSIDE or (quantised and op.startswith("MUL_MAT"))
        names = (_name_of(source).decode(errors="replace") for source in sources)
        settings = {
            "name": _name_of(address).decode(errors="replace"),
            "precision": min(halves, default="float16" if half_inside else "float32"),
            "quantised": quantised,
            "reads": tuple(name for name in names if name.endswith((".weight", ".bias"))),
        }
        key = str(len(self.taps))
        self.taps[key] = {"value": _values(address), "inputs": inputs, "settings": settings}
        self._origins[address] = (key,)
        return True


def _values(address: int) -> Array:
    tensor, data = _Tensor.from_address(address), np.empty(_bytes_of(address), np.uint8)
    _copy_out(address, data.ctypes.data, 0, data.size)
    dtype = np.float32 if tensor.type == _F32 else np.float16
    return np.ndarray(tensor.ne[::-1], dtype, data, strides=tensor.nb[::-1])
