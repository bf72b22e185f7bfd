"""Reading saved tensors in every common format, without running anything that a file holds."""

from closecall.files.checkpoints.contents import Contents, Format
from closecall.files.checkpoints.folders import read_path
from closecall.files.checkpoints.nests import contents_of
from closecall.files.checkpoints.parts import Part, choose_parts

__all__ = ["Contents", "Format", "Part", "choose_parts", "contents_of", "read_path"]
