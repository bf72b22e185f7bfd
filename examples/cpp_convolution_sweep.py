"""When does the C++ convolution of `cpp_convolution_training.py` really go wrong in training?

Only the kernel with the stale buffer does, and only without a bias. All else is rounding.
"""

import argparse
import functools

from cpp_convolution_training import case

import closecall

AXES = {"stale": [False, True], "bias": [True, False], "steps": [10]}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    print(closecall.sweep(functools.partial(case, **vars(parser.parse_args())), AXES))
