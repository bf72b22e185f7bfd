"""A pass of two recordings is earned: what was not compared never passes."""

import collections
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import closecall
from tests.recordings.programs import mlp, one_pass, record, train


def as_buffer(model):
    weight = model[1].weight.detach()
    del model[1].weight
    model[1].register_buffer("weight", weight)


def without_weights(model):
    model[1] = nn.LayerNorm(32, elementwise_affine=False)


@pytest.mark.parametrize(
    ("lose", "words"),
    [
        (lambda model: model[1].weight.requires_grad_(False), "requires no gradient"),
        (as_buffer, "is a buffer"),
        (without_weights, "has no such weight"),
    ],
)
@pytest.mark.parametrize("trains", [False, True])
def test_a_lost_gradient_is_a_fault(both, lose, words, trains):
    def program(path, loses):
        model = mlp()
        if loses:
            lose(model)
        if trains:
            train(path, model, torch.optim.SGD(model.parameters(), 0.1))
        else:
            one_pass(path, model)

    report = both(program, trains, not trains)
    assert (report.verdict, report.culprit.phase) == ("different", "backward"), report
    assert report.culprit.tensor.startswith("1.")
    assert words in report.cause


@pytest.mark.parametrize(
    ("frozen", "input_gradient", "verdict"),
    [(False, False, "different"), (True, False, "identical"), (True, True, "different")],
)
def test_a_run_without_backward(both, frozen, input_gradient, verdict):
    def program(path, backward):
        model = mlp().requires_grad_(backward or not frozen)
        x = torch.randn(8, 16, requires_grad=backward and input_gradient)
        with closecall.record(path):
            output = model(x)
            if backward:
                output.sum().backward()

    report = both(program, True, False)
    assert report.verdict == verdict, report
    assert ("Forward only" in str(report).splitlines()[0]) == report.passed


def test_a_weight_that_is_unfrozen_inside_the_block_has_its_gradient_compared(both):
    def program(path, factor):
        model, x = mlp().requires_grad_(False), torch.randn(8, 16)
        with closecall.record(path) as run:
            run.keep(y=model(x))
            (model.requires_grad_()(x).sum() * factor).backward()

    assert both(program, 1, 2).verdict == "different"


def test_gradients_of_weights_in_another_form_do_not_pass(both):
    def program(path, factored):
        first, second, x = torch.randn(16, 16), torch.eye(16).flip(0) * 2, torch.randn(8, 16)
        layer = nn.Linear(16, 16, bias=False)
        layer.weight.data = first @ second if factored else first
        with closecall.record(path) as run:
            y = layer(x) if factored else layer(x @ second.T)
            y.square().sum().backward()
            run.keep(y=y)

    assert not both(program, False, True).passed


@pytest.mark.parametrize("seed", range(3))
def test_other_maths_with_equal_bits_is_different(both, seed):
    def program(path, eps):
        torch.manual_seed(seed)
        norm, x = nn.RMSNorm(64, eps=eps).bfloat16(), torch.randn(4, 64).bfloat16()
        with closecall.record(path):
            norm(x)

    report = both(program, 1e-5, 9e-6)
    assert (report.verdict, report.tensors[0].difference) == ("different", 0), report


@pytest.mark.parametrize(
    "x",
    [-torch.ones(8), -torch.ones(600, 600), torch.zeros(40), torch.ones(0, 4)],
    ids=["NaN", "NaN in a sketch", "infinite", "empty"],
)
def test_results_with_nothing_to_compare_do_not_pass(both, x):
    def program(path, factor):
        with closecall.record(path) as run:
            run.keep(y=x.log() * factor)

    assert both(program, 1, 7).verdict == "inconclusive"


def in_a_thread(work):
    made = []
    thread = threading.Thread(target=lambda: made.append(work()))
    thread.start()
    thread.join()
    return made[0]


def in_a_pool(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.mark.parametrize("elsewhere", [in_a_thread, in_a_pool])
@pytest.mark.parametrize("as_module", [False, True])
def test_work_on_another_thread_does_not_pass_on_equal_bits(both, elsewhere, as_module):
    def program(path, eps):
        norm, x = nn.RMSNorm(64, eps=eps).bfloat16(), torch.randn(4, 64).bfloat16()
        with closecall.record(path) as run:
            run.keep(y=elsewhere(lambda: norm(x) if as_module else norm.forward(x)) + 1)

    report = both(program, 1e-5, 9e-6)
    assert report.verdict == "inconclusive"
    assert "another thread" in report.cause


def test_a_loader_may_use_a_thread(both):
    def program(path, _):
        model, x = mlp(), torch.randn(8, 16)
        with closecall.record(path):
            model(in_a_pool(lambda: x / 3))

    assert both(program, None, None).verdict == "identical"


def test_a_result_from_before_the_block_does_not_pass(both):
    def program(path, _):
        x = torch.randn(32)
        early = x.exp()
        with closecall.record(path) as run:
            run.keep(early=early, y=x.sin())

    assert "made or read early" in both(program, None, None).cause


class Returning(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y, self.wrap(y * self.factor)


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda t: collections.deque([t]),
        lambda t: {"a": t}.values(),
        lambda t: (part for part in t),
        lambda t: t.detach().numpy(),
        lambda t: t.to_sparse(),
        lambda t: range(int(t.abs().sum())),
    ],
)
def test_a_result_in_any_container_is_compared_or_does_not_pass(both, wrap, kept):
    def program(path, factor):
        model, x = Returning(4, 4), torch.randn(8, 4)
        model.wrap, model.factor = wrap, factor
        with closecall.record(path) as run:
            output = model(x)
            if kept:
                run.keep(output=output)

    try:
        answer = both(program, 2, 3).verdict
    except closecall.Error:
        answer = "refused"
    assert answer in ("different", "inconclusive", "refused")


EVALUATING = """
import sys, torch
rate, evaluations, late = float(sys.argv[1]), int(sys.argv[2]), "late" in sys.argv
torch.manual_seed(0)
model, data = torch.nn.Linear(8, 2), torch.randn(8, 4, 8)
optimizer = None if late else torch.optim.SGD(model.parameters(), rate)
with torch.inference_mode() if late else torch.no_grad():
    for index in range(evaluations):
        model(data[index % 8] + 1)
optimizer = optimizer or torch.optim.SGD(model.parameters(), rate)
for x in data:
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    with torch.no_grad():
        for index in range(evaluations):
            model(data[index % 8] + 1)
"""


@pytest.mark.parametrize(
    "arguments", [("2",), pytest.param(("70", "late"), marks=pytest.mark.slow)]
)
def test_evaluation_does_not_use_up_the_steps(tmp_path, arguments):
    (tmp_path / "train.py").write_text(EVALUATING)
    for name, own in (("a", ("0.1", *arguments)), ("b", ("0.5", *arguments)), ("c", ("0.1", "0"))):
        assert record(tmp_path, name, "train.py", *own).exit_code == 0
    wrong, plain = (closecall.compare_recordings(tmp_path / "a", tmp_path / n) for n in "bc")
    assert (wrong.verdict, wrong.culprit.phase, wrong.culprit.step) == ("different", "update", 0)
    assert plain.verdict == "identical", plain
    assert "Covers steps 0 to 2." in str(plain).splitlines()[0]
    assert "evaluation calls" in str(plain)


@pytest.mark.slow
def test_a_script_that_only_evaluates_says_so(tmp_path):
    lines = "import torch", "m = torch.nn.Linear(2, 2).eval()", "while True: m(torch.ones(2))"
    (tmp_path / "serve.py").write_text("\n".join(lines))
    assert record(tmp_path, "run", "serve.py").exit_code == 0
    report = closecall.compare_recordings(tmp_path / "run", tmp_path / "run")
    assert "Forward only" in " ".join(str(report).split())


@pytest.mark.parametrize("slope", [1.0, 1.001])
def test_near_ties_that_move_gradients_are_decided(both, slope):
    def program(path, rewritten):
        conv, x = nn.Conv2d(3, 8, 3).bfloat16(), torch.randn(8, 3, 16, 16).bfloat16()
        with closecall.record(path) as run:
            y = (conv(x) - 0.6) / 3 if rewritten else conv(x) / 3 - 0.2
            y.register_hook(lambda gradient: gradient * slope if rewritten else gradient)
            pooled = nn.functional.max_pool2d(y.relu(), 2).clamp(max=0.3)
            (pooled.square().float().mean() + y.amax(1).abs().float().mean()).backward()
            run.keep(pooled=pooled)

    report = both(program, False, True)
    assert report.verdict == ("rounding" if slope == 1 else "different"), report


def test_one_flip_in_float32_is_no_loss_of_precision(both):
    def program(path, rewritten):
        x = torch.randn(64, 64)
        x[0, 0] = 1e-9
        x.requires_grad_()
        with closecall.record(path) as run:
            y = ((x + 1) - 1 if rewritten else x).relu()
            y.sum().backward()
            run.keep(y=y)

    assert both(program, False, True).verdict == "rounding"


def test_an_activation_that_is_made_to_require_a_gradient_is_no_weight(both):
    def program(path, marked):
        model, x = mlp(), torch.randn(8, 16)
        model[0].requires_grad_(False)
        model[0].register_forward_hook(lambda _, __, output: output.requires_grad_(marked))
        one_pass(path, model, x)

    assert both(program, False, True).verdict == "identical"


@pytest.mark.parametrize("holder", ["list", "module"])
@pytest.mark.parametrize(
    ("share", "verdict"), [(0.1, "identical"), (0.9, "different"), (None, "inconclusive")]
)
def test_a_running_average_of_the_weights(both, holder, share, verdict):
    def program(path, share):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        twin = copy.deepcopy(model).requires_grad_(False)
        tensors = [*twin.parameters()]
        averages = tensors if holder == "module" else [own.detach().clone() for own in tensors]
        with closecall.record(path):
            for x in torch.randn(3, 4, model[0].in_features):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
                for index, weight in enumerate(model.parameters()) if share else ():
                    averages[index].lerp_(weight.detach(), share)

    report = both(program, 0.1, share)
    assert report.verdict == verdict, report
