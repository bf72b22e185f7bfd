"""From which size do the spellings of `broadcast_spellings.py` part, and how often?

A sum of few terms is added in one order by all of them. Where the orders first part, it is a
matter of the seed whether the bits do.
"""

import argparse
import functools

from broadcast_spellings import case

import closecall

AXES = {"size": range(2, 10), "dtype": ["float32", "float64"], "seed": range(6)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    print(closecall.sweep(functools.partial(case, **vars(parser.parse_args())), AXES))
