"""Reading saved tensors in every common format, without running anything that a file holds.

To add a format, write a module that defines a `Format`, and list it in `formats.FORMATS`.
"""

from closecall.checkpoints.readers.contents import Contents
from closecall.checkpoints.readers.folders import read_path
from closecall.checkpoints.readers.walk import contents_of

__all__ = ["Contents", "contents_of", "read_path"]
