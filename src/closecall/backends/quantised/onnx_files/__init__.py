"""Quantised ONNX files: QDQ, dynamic and MatMulNBits. Importing this imports no ONNX library."""

from closecall.backends.job import Job
from closecall.backends.onnx import as_onnx_file, require_runtime
from closecall.backends.quantised.model import QuantisedModel


def try_open(role: str, given: object, job: Job) -> QuantisedModel | None:
    if (file := as_onnx_file(given)) is None:
        return None
    require_runtime(role)
    from closecall.backends.quantised.onnx_files.model import open_file

    return open_file(role, file, job)
