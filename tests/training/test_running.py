"""Batches, bad input, Ctrl-C, memory, and what is left behind."""

import copy
import gc
import json
import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import closecall
from closecall.comparison.cases import run_case
from tests.training.setups import classify, data, net, place, rewritten, sgd, train


def copies():
    model = net()
    return model, copy.deepcopy(model)


def test_a_loader_is_started_over():
    loader = DataLoader(TensorDataset(*data(1)[0]), batch_size=5, shuffle=True)
    assert "7 steps" in str(train(*copies(), loader, steps=7))


def test_a_generator_is_not_read_ahead():
    source = (batch for batch in data(5))
    assert "3 steps" in str(train(*copies(), source, steps=3))
    assert len(list(source)) == 2


def test_a_generator_that_runs_out_is_not_passed_over_in_silence():
    report = train(*copies(), iter(data(2)), steps=9)
    assert report.verdict == "inconclusive"
    assert "ran out after 2 steps of the 9" in report.to_dict()["unchecked"][0]


def test_a_loss_may_consume_its_batch():
    def loss(model, batch):
        return classify(model, (batch.pop("x").mul_(2), batch.pop("y")))

    model, (x, y) = net(), data(1)[0]
    batch = {"x": x.clone(), "y": y}
    assert train(model, rewritten(model), [batch], loss=loss, steps=2).verdict == "rounding"
    assert batch["x"].equal(x)


def interrupting(after):
    yield from data(after)
    raise KeyboardInterrupt


@pytest.mark.parametrize("after", [0, 3])
def test_ctrl_c_is_never_a_pass(after):
    report = train(*copies(), interrupting(after))
    assert (report.verdict, report.passed) == ("inconclusive", False)
    assert ("3 steps" if after else "first step") in str(report)


@pytest.mark.parametrize("failure", [None, KeyboardInterrupt, ValueError])
def test_the_models_come_back_untouched(failure):
    model = net(nn.BatchNorm1d(16))
    candidate, batches = rewritten(model), data(3)
    classify(model, batches[0]).backward()
    candidate.load_state_dict(model.state_dict())
    calls = []

    def loss(model, batch):
        value = classify(model, batch)
        calls.append(random.random())
        if failure and len(calls) == 12:
            raise failure
        return value

    def facts():
        tensors = [t for m in (model, candidate) for t in m.state_dict(keep_vars=True).values()]
        grads = [None if t.grad is None else t.grad.tolist() for t in tensors]
        held = [(id(t), t.data_ptr(), t._version, t.tolist()) for t in tensors]
        return held, grads, torch.get_rng_state().tolist(), random.getstate()

    before = facts()
    if failure is ValueError:
        with pytest.raises(closecall.Error, match="ValueError"):
            train(model, candidate, batches, loss=loss)
    else:
        assert train(model, candidate, batches, loss=loss).passed is not bool(failure)
    assert facts() == before


def test_memory_does_not_grow_with_the_steps():
    alive = []

    def batches():
        for step in range(24):
            if step in (6, 23):
                gc.collect()
                alive.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
            yield data(1)[0]

    model = net()
    assert train(model, rewritten(model), batches()).passed
    assert alive[1] <= alive[0]


def test_a_case_reaches_it_and_the_report_is_strict_json():
    model = net()
    case = {"reference": model, "candidate": rewritten(model, act=nn.Softsign()), "batches": data()}
    with torch.no_grad():
        report = run_case({"study": "training", "loss": classify, "optimizer": sgd, **case})
    assert place(report) == ("different", 0, "forward", "act")
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["culprit"]["step"] == 0


def failing_loader():
    yield from data(1)
    raise OSError("disk gone")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: {"batches": []}, "batches is empty"),
        (lambda m: {"batches": 3}, "batches is a int"),
        (lambda m: {"batches": {"x": torch.ones(2)}}, r"\[batch\]"),
        (lambda m: {"batches": failing_loader()}, "Reading batches raised OSError"),
        (lambda m: {"steps": 0}, "steps is 0"),
        (lambda m: {"steps": 2.5}, "steps is 2.5"),
        (lambda m: {"seed": -1}, "seed is -1"),
        (lambda m: {"min_effect": -1}, "min_effect is -1"),
        (lambda m: {"names": {"nowhere": "up"}}, "names mentions 'nowhere'"),
        (lambda m: {"loss": "mse"}, "loss is a str"),
        (lambda m: {"loss": nn.MSELoss()}, "Wrap it"),
        (lambda m: {"loss": lambda model, batch: model(batch[0])}, r"shape \[12, 4\]"),
        (lambda m: {"loss": lambda *given: classify(*given).detach()}, "has no gradient"),
        (lambda m: {"loss": lambda _, batch: classify(m, batch)}, "no parameter of the candidate"),
        (lambda m: {"optimizer": sgd(m.parameters())}, "optimizer is a SGD"),
        (lambda m: {"optimizer": (sgd,) * 3}, "tuple of 3"),
        (lambda m: {"optimizer": lambda p: (sgd(p), None)}, "has no step"),
        (lambda m: {"optimizer": lambda _: sgd(m.parameters())}, "parameters of the reference"),
        (lambda m: {"optimizer": lambda p: torch.optim.SGD(p, -1)}, "optimizer= raised"),
        (lambda m: {"optimizer": torch.optim.LBFGS}, "needs no closure"),
        (lambda m: {"scheduler": 0.1}, "scheduler is a float"),
        (lambda m: {"scheduler": lambda _: 3}, "scheduler= returned a int"),
        (lambda m: {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau}, "needs an argument"),
        (lambda m: {"scaler": torch.amp.GradScaler("cpu")}, "scaler is a GradScaler"),
        (lambda m: {"scaler": lambda s=torch.amp.GradScaler("cpu"): s}, "same object twice"),  # noqa: B008
        (lambda m: {"clip": 0}, "clip is 0"),
        (lambda m: {"accumulate": 0}, "accumulate is 0"),
        (lambda m: {"accumulate": (2, 3)}, "must divide"),
        (lambda m: {"accumulate": 7}, "has only 6"),
        (lambda m: {"accumulate": (1, 2), "batches": [torch.ones(2, n) for n in (1, 2)]}, "Pad it"),
        (lambda m: {"candidate": nn.Linear}, "the class Linear"),
        (lambda m: {"candidate": nn.Tanh()}, "nothing can train"),
        (lambda m: {"candidate": nn.LazyLinear(4)}, "no values yet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(change, message):
    reference, candidate = copies()
    with pytest.raises(closecall.Error, match=message):
        train(**{"reference": reference, "candidate": candidate} | change(reference))
