"""Cases that a worker can import."""

import ctypes
import os
import time

import torch

READ_AT_IMPORT = os.environ.get("SWEEP_MODE")


def pair(wrong, size=4):
    scale = 3 if wrong else 2
    return {
        "reference": lambda x: x * 2,
        "candidate": lambda x: x * scale,
        "args": torch.arange(1.0, size + 1),
    }


def threshold(size, bias, mode="a"):
    return pair(size >= 83 and not bias, size)


def unruly(act):
    def candidate(x):
        if act == "segfault":
            ctypes.string_at(0)
        if act == "hang":
            time.sleep(3600)
        if act == "raise":
            raise ValueError("not this shape")
        return x * 2

    return pair(False) | {"candidate": candidate}


def environment(size, log, read="call"):
    """One model on both sides, which reads a variable at import, at build or at each call."""
    at_build = os.environ.get("SWEEP_MODE")
    layer = torch.nn.Linear(32, 32)
    torch.nn.init.normal_(layer.weight)

    def model(x):
        with open(log, "a") as file:
            print(os.getpid(), file=file)
        found = {"import": READ_AT_IMPORT, "build": at_build}.get(
            read, os.environ.get("SWEEP_MODE")
        )
        if found == "crash":
            os.abort()
        return layer(x) * (2 if found == "wrong" and size > 2 else 1)

    return {"reference": model, "candidate": model, "args": torch.randn(size, 32)}


def logged(size, log):
    with open(log, "a") as file:
        print(size, file=file)
    time.sleep(0.1)
    return pair(size >= 20)


def scaling(log):
    with open(log, "a") as file:
        print(os.getpid(), file=file)
    scale = int(os.environ["SWEEP_SCALE"])
    return lambda x: x * scale
