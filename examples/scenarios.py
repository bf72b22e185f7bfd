"""Five puzzles that people met on GPUs, each put to closecall.

Every case is in a file of its own beside this one, which also says what stands in for the GPU.
"""

import argparse
import re
import sys
from functools import partial

import broadcast_spellings
import broadcast_spellings_sweep
import cpp_convolution_sweep
import cpp_convolution_training
import mxnet_convolution_sweep
import rnn_save_and_load
import torch
import unrepeatable_gradient
import unrepeatable_gradient_sweep
import winograd_autotune_sweep

import closecall


def ask(verb, case):
    return verb(**{name: value for name, value in case.items() if name != "study"})


def swept(example, device):
    case = partial(example.case, device=device)
    return closecall.sweep(case, example.AXES, env=getattr(example, "ENV", None))


def twins(device):
    """Twin models get unequal gradients (unrepeatable_gradient.py)"""
    # A race needs two threads.
    torch.set_num_threads(max(2, threads := torch.get_num_threads()))
    report = ask(closecall.compare_runs, unrepeatable_gradient.case(device=device))
    torch.set_num_threads(threads)
    yield "Does one model repeat itself?", report
    example = unrepeatable_gradient_sweep
    yield "When does it not?", swept(example, device)
    plain = closecall.sweep(partial(example.plain_case, device=device), example.PLAIN_AXES)
    yield "Does the plain Conv2d depend on the thread count?", plain


def drift(device):
    """A C++ convolution drifts away in training (cpp_convolution_training.py)"""
    answer = partial(cpp_convolution_training.answer, device=device)
    yield "Is the correct kernel cleared?", answer()
    yield "Is the kernel with a stale buffer caught?", answer(stale=True)
    yield "When does it go wrong?", swept(cpp_convolution_sweep, device)


def spellings(device):
    """Spellings of one product disagree (broadcast_spellings.py)"""
    case = broadcast_spellings.case(device=device)
    yield "Is one of them wrong?", ask(closecall.compare_many, case)
    yield "From which size do they part?", swept(broadcast_spellings_sweep, device)
    case = broadcast_spellings.case(dtype="float64", drawn_as="float32", device=device)
    yield "And with float32 data cast to float64?", ask(closecall.compare_many, case)


def reloading(device):
    """Saving and loading corrupts an RNN (rnn_save_and_load.py)"""
    case = partial(rnn_save_and_load.case, device=device)
    yield "Which stage does it?", ask(closecall.compare_stages, case(faulty=True))
    yield "Is loading to the CPU first clean?", ask(closecall.compare_stages, case(faulty=False))


def autotuning(device):
    """Autotuning changes a convolution (winograd_autotune_sweep.py, mxnet_convolution_sweep.py)"""
    yield "What does a tuner that may pick Winograd do?", swept(winograd_autotune_sweep, device)
    if not mxnet_convolution_sweep.MXNET_PYTHON.exists():
        raise closecall.Error("MXNet has no environment yet. Run `make mxnet`.")
    yield "What changes MXNet's own result?", swept(mxnet_convolution_sweep, device)


SCENARIOS = {"A": twins, "B": drift, "C": spellings, "D": reloading, "E": autotuning}


def briefly(answer):
    """Without the small print, and a sweep without its grid."""
    text, labels = str(answer), "Checked|Error|Limit|Top pick|Try|Ran"
    if isinstance(answer, closecall.Sweep):
        text = text.partition("\n\n")[0]
        labels += "|Note|Example" if answer.passed else "|Note"
    elif not answer.groups:
        labels += "|Note"
    return re.sub(rf"\n  ({labels}) .*(\n {{4,}}.*)*", "", text)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("letters", nargs="*", metavar="LETTER", help="of A to E; all by default")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--full", action="store_true", help="print the whole reports")
    options = parser.parse_args(arguments)
    letters = [letter.upper() for letter in options.letters] or SCENARIOS
    if unknown := set(letters) - SCENARIOS.keys():
        parser.error(f"there is no scenario {min(unknown)}. Choose from {', '.join(SCENARIOS)}.")
    try:
        torch.ones(1, device=options.device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"torch cannot use the device {options.device!r} here: {error}")

    status = 0
    for letter in letters:
        title = f"{letter}. {SCENARIOS[letter].__doc__}"
        print(title, "=" * len(title), sep="\n", end="\n\n", flush=True)
        try:
            for question, answer in SCENARIOS[letter](options.device):
                print(question, answer if options.full else briefly(answer), sep="\n", end="\n\n")
                sys.stdout.flush()
        except closecall.Error as error:
            print(f"Scenario {letter} stopped: {error}\n", file=sys.stderr)
            status = 2
    return status


if __name__ == "__main__":
    sys.exit(main())
