"""Sides on NumPy arrays, for workers to load."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np


class Dense:
    """tanh(x @ weight.T) * scale, with every optional method."""

    def __init__(self, weight, scale=2.0, slope_error=0.0):
        self.parameters = {"weight": weight}
        self.scale, self.slope_error = scale, slope_error

    def __call__(self, x, *, weight):
        return self.intermediates(x, weight=weight)["scaled"]

    def intermediates(self, x, *, weight):
        product = x @ weight.T
        squashed = np.tanh(product)
        return {"product": product, "squashed": squashed, "scaled": squashed * self.scale}

    def vjp(self, cotangent, x, *, weight):
        inner = cotangent * self.scale * (1 + self.slope_error - np.tanh(x @ weight.T) ** 2)
        return {0: inner @ weight, "weight": inner.T @ x}

    def exact(self):
        return self


class WrongInFloat32(Dense):
    def __call__(self, x, *, weight):
        return super().__call__(x, weight=weight) * (1.001 if x.dtype == np.float32 else 1)


class NeverWide(Dense):
    def __call__(self, x, *, weight):
        return super().__call__(x, weight=weight).astype(np.float32)


class BadGradient(Dense):
    def vjp(self, cotangent, x, *, weight):
        return x[0]


def softmax(temperature=1.0, through=np.float32):
    def side(x):
        weights = np.exp(x / temperature).astype(through).astype(x.dtype)
        return {"weights": weights / weights.sum(-1, keepdims=True), "top": x.argmax(-1)}

    return side


def describes_its_arguments():
    return lambda x, *, times: (x * times, np.array(x.strides) // x.itemsize)


def overwrites():
    return lambda x: np.negative(x, out=x)


def noisy():
    def side(x):
        print("\0\x80 python" * 20_000)
        os.write(1, b"\xff raw")
        subprocess.run(["echo", "a child"], check=True)
        return -x + len(sys.stdin.read())

    return side


def reads_environment():
    return lambda x: x * float(os.environ.get("CLOSECALL_TEST_FACTOR", "-1"))


def returns_nothing():
    pass


def troubled(how, pids):
    """Starts descendants, notes them and itself in the file `pids`, and then misbehaves."""

    def side(x):
        sleep = ["sleep", "600"]
        started = [subprocess.Popen(sleep, start_new_session=own).pid for own in (False, True)]
        with Path(pids).open("a") as file:
            print(os.getppid(), os.getpid(), *started, file=file)
        print("my last words", file=sys.stderr)
        if how == "segfault":
            ctypes.string_at(0)
        elif how == "exit":
            os._exit(7)
        elif how == "raise":
            raise ValueError("no such luck")
        elif how == "hang":
            # Without releasing the GIL, as a stuck kernel would.
            ctypes.PyDLL(None).sleep(600)
        return -x

    return side
