import numpy as np
import torch

from closecall.backends.bridge import Runtime
from closecall.backends.files import FileKind
from closecall.backends.runtime_side import RuntimeSide

FILE_KIND = FileKind("toy", (".toy",))


class Toy(Runtime):
    """A file that holds the matrix of tanh(x @ matrix.T)."""

    label = "Toy"

    def __init__(self, path):
        self.matrix = np.loadtxt(path, np.float32)

    def forward(self, inputs):
        return [torch.from_numpy(np.tanh(inputs[0].numpy() @ self.matrix.T))]


def try_open(role, given, job, stack):
    path = FILE_KIND.path_of(given)
    return RuntimeSide(role, Toy(path), job) if path else None
