"""torch.library ops and NumPy round trips inside a model that can otherwise be seen into."""

import pytest
import torch

import closecall
from tests.core.models import Apply
from tests.kernels.kernels import Accumulating, Builtin, LibraryOp, RoundTrip, around, batch

PLACES = ["candidate", "reference", "both"]


def compare(kernel, place, **options):
    other = LibraryOp() if place == "both" else Builtin()
    sides = (kernel, other) if place == "reference" else (other, kernel)
    return closecall.compare(*map(around, sides), batch(), **options)


@pytest.mark.parametrize("place", PLACES)
def test_a_sound_op_passes(place):
    assert compare(LibraryOp(), place).passed


@pytest.mark.parametrize("place", PLACES)
def test_a_sound_round_trip_passes(place):
    assert compare(RoundTrip(), place, backward=False).passed


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("fault", "phase"),
    [("early cut-off", "forward"), ("skips a row", "forward"), ("backward sign", "backward")],
)
def test_a_faulty_op_is_named(fault, phase, place):
    report = compare(LibraryOp(fault), place)
    assert report.verdict == "different"
    assert (report.culprit.phase, report.culprit.module) == (phase, "act")
    assert "softplus" in f"{report.culprit.op} {report.culprit.function}"


@pytest.mark.parametrize("place", PLACES)
def test_a_slightly_wrong_round_trip_is_placed(place):
    report = compare(RoundTrip(shift=1e-3), place, backward=False)
    assert (report.verdict, report.culprit.module) == ("different", "act")


@pytest.mark.parametrize("place", ["candidate", "both"])
def test_a_hidden_downcast_is_imprecise(place):
    report = compare(LibraryOp("half precision"), place)
    assert (report.verdict, report.culprit.module) == ("imprecise", "act")


def test_a_round_trip_that_cuts_the_gradient_is_a_difference():
    report = compare(RoundTrip(), "candidate")
    assert (report.verdict, report.culprit.phase) == ("different", "backward")


@pytest.mark.parametrize("place", PLACES)
def test_memory_left_from_the_call_before(place):
    report = compare(Accumulating(), place, backward=False)
    assert (report.verdict, report.culprit.module) == ("different", "act")


def test_uninitialised_memory_is_caught_even_where_it_holds_the_right_values():
    """Fresh pages hold zeros, and so does the last row of the right answer."""

    def doubled(x):
        return torch.from_numpy(2 * x.numpy())

    def forgetful(x):
        result = torch.empty_like(x)
        result.numpy()[:-1] = 2 * x.numpy()[:-1]
        return result

    x = torch.randn(256, 256)
    x[-1] = 0
    assert closecall.compare(doubled, forgetful, (x,)).verdict == "different"


def test_a_faulty_op_inside_compiled_code_is_not_put_on_the_compiler():
    compiled = torch.compile(around(LibraryOp("early cut-off")), backend="aot_eager")
    report = closecall.compare(around(Builtin()), compiled, batch())
    assert (report.verdict, report.culprit.module) == ("different", "act")
    assert "backend" not in report.to_dict()["cause"]


@pytest.mark.parametrize(("shift", "gain", "module"), [(2e-3, 1, "act"), (0, 1.002, "gain")])
def test_a_fault_under_the_noise_of_half_precision_is_placed(shift, gain, module):
    def kernel(x):
        return RoundTrip(shift)(x.float()).to(x.dtype)

    sides = []
    for act, factor in ((Builtin(), 1), (Apply(kernel), gain)):
        model = around(act)
        model.gain, model.last = Apply(lambda x, factor=factor: x * factor), torch.nn.Tanh()
        sides.append(model.bfloat16())
    report = closecall.compare(*sides, torch.randn(256, 8).bfloat16(), backward=False)
    assert (report.verdict, report.culprit.module) == ("different", module), report
