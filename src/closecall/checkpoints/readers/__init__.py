"""Reading saved tensors in every common format, without running anything that a file holds."""

from closecall.checkpoints.readers.contents import Contents, Format
from closecall.checkpoints.readers.folders import read_path
from closecall.checkpoints.readers.nests import contents_of
from closecall.checkpoints.readers.parts import Part, choose_parts

__all__ = ["Contents", "Format", "Part", "choose_parts", "contents_of", "read_path"]
