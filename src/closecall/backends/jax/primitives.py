"""One JAX primitive, as it was traced or in float64."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from torch import Tensor

from closecall.backends.jax.shortcuts import shortcut
from closecall.backends.jax.trees import dtype_of, holds_numbers, stand_in
from closecall.types.arrays import to_numpy, to_tensor
from closecall.types.finding import Phase
from closecall.types.graph import Place
from closecall.types.precision import FLOAT64, precision_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Copy values without arithmetic.
MOVES = _names("""
    broadcast_in_dim concatenate copy device_put dynamic_slice dynamic_update_slice gather name
    optimization_barrier pad reshape rev scatter select_n slice split squeeze
    stack stop_gradient tile transpose unstack
""")
# Add up many terms, so their error is set by the terms and not by a result that may cancel.
SUMS = _names("""
    conv_general_dilated cumsum dot_general fft reduce_sum reduce_window_sum scatter-add
""")
COMMUTES = _names("add add_any eq max min mul ne")
# Jump between floats.
STEPS = _names("ceil floor rem round sign")
# Mean something only in the dtype that they were traced in, or run code that JAX cannot see.
_NO_FLOAT64_FORM = _names("""
    bitcast_convert_type ffi_call io_callback nextafter pallas_call pure_callback
""")
# Say only which devices hold a value.
PLACEMENTS = _names("pvary reshard sharding_constraint")
# Their results are their operands, but for rounding.
_ROUNDS_ONLY = _names("reduce_precision")

_JAX = str(Path(jax.__file__).parent) + os.sep
_SIDES = str(Path(__file__).parents[1]) + os.sep
_LIBRARY = re.compile(r"-packages[/\\]|[/\\](contextlib|functools)\.py$")
_TRANSFORM = re.compile(r"\b(jvp|transpose|vmap)\(|\)|\b(rematted_computation|checkpoint)\b")


def real_results(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Operands and results are tensors, except those that hold no numbers."""
    return shortcut(eqn, operands, shadow=False) or _on_tensors(eqn, operands, eqn.params)


def exact_results(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any] | None:
    """None where the primitive has no float64 form."""
    if eqn.primitive.name in _NO_FLOAT64_FORM:
        return None
    if eqn.primitive.name in _ROUNDS_ONLY:
        return list(operands)
    if results := shortcut(eqn, operands, shadow=True):
        return results
    try:
        with jax.enable_x64(True):
            results = _on_tensors(eqn, operands, _wide_params(eqn))
    except MemoryError:
        raise
    except Exception:
        return None
    return (
        None if any(precision_of(r.dtype).roundoff > FLOAT64.roundoff for r in results) else results
    )


def _on_tensors(eqn: JaxprEqn, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    results = _bind(eqn, [to_numpy(x) if isinstance(x, Tensor) else x for x in operands], params)
    return [to_tensor(result) if holds_numbers(result.dtype) else result for result in results]


def _bind(eqn: JaxprEqn, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    primitive: Any = eqn.primitive
    # Every value is whole and on one device here, whatever mesh the program was traced for.
    params = {k: None if k in ("sharding", "out_sharding") else v for k, v in params.items()}
    with eqn.ctx.manager, _no_mesh():
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def _no_mesh() -> Any:
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def _wide(dtype: Any) -> Any:
    if not precision_of(dtype).rounds:
        return dtype
    return np.dtype(np.complex128 if "complex" in str(dtype) else np.float64)


def _wide_params(eqn: JaxprEqn) -> dict[str, Any]:
    params = dict(eqn.params)
    for name, value in params.items():
        if isinstance(value, np.dtype):
            params[name] = _wide(value)
        elif isinstance(value, Jaxpr):
            params[name] = _wide_jaxpr(value)
        elif name == "precision":
            params[name] = None
    return params


@functools.lru_cache(maxsize=256)
def _wide_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    """For the little function by which a scatter or a reduction combines two elements."""

    def function(*operands: Any) -> list[Any]:
        values = dict(zip(jaxpr.invars, operands, strict=True))

        def read(atom: Any) -> Any:
            if isinstance(atom, Literal):
                return np.asarray(atom.val, _wide(dtype_of(atom)))
            return values[atom]

        for eqn in jaxpr.eqns:
            results = _bind(eqn, list(map(read, eqn.invars)), _wide_params(eqn))
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    avals: list[Any] = [variable.aval for variable in jaxpr.invars]
    operands = (stand_in(aval.shape, _wide(aval.dtype)) for aval in avals)
    traced: Jaxpr = jax.make_jaxpr(function)(*operands).jaxpr
    return traced


def place_of(eqn: JaxprEqn, outer: Place, phase: Phase) -> Place:
    """JAX reuses the trace of a jitted helper, lines and all, so only its own lines are trusted."""
    scopes = _TRANSFORM.sub("", str(eqn.source_info.name_stack)).split("/")
    module = ".".join(scope for scope in (outer.module, *scopes) if scope and "->" not in scope)
    function, source = outer.function, outer.source
    traceback: Any = eqn.source_info.traceback
    frames: list[Any] = []
    for frame in traceback.frames if traceback else ():
        traced_from = frame.file_name.startswith(_JAX) and "trace_to_jaxpr" in frame.function_name
        if frame.file_name.startswith(_SIDES) or (traced_from and outer.source):
            break
        if not frame.file_name.startswith(_JAX):
            frames.append(frame)
    if frames := [frame for frame in frames if not _LIBRARY.search(frame.file_name)] or frames:
        function, source = frames[0].function_name, f"{frames[0].file_name}:{frames[0].line_num}"
    return Place(phase, module or None, function, source, hash((outer.call_path, id(eqn))))
