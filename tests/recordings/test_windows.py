"""Which steps are compared: a later window, a resumed run, and the schedule beyond."""

import pytest
import torch
from torch.optim import lr_scheduler

import closecall
from tests.recordings.programs import mlp, record, train

pytestmark = pytest.mark.slow

SCRIPT = """
import sys, torch
from torch import nn
options = dict(argument.split("=") for argument in sys.argv[1:])
dtype, lost = getattr(torch, options.get("dtype", "float32")), options.get("lose", "")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Dropout(0.2), nn.Linear(16, 2))
inputs, targets = torch.randn(9, 6, 8).to(dtype), torch.randn(9, 6, 2).to(dtype)
optimizer = torch.optim.AdamW(model.to(dtype).parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
parts, first = {"weights": model, "schedule": scheduler, "state": optimizer}, 0
if "lose" in options:
    saved, first = torch.load("checkpoint.pt"), 3
    if lost == "state":
        saved["state"]["state"] = {}
    for name, part in parts.items():
        if name != lost or name == "state":
            part.load_state_dict(saved[name])
    if lost != "random":
        torch.set_rng_state(saved["random"])
for step in range(first, 9):
    if step == 3 and not first:
        saved = {name: part.state_dict() for name, part in parts.items()}
        torch.save(saved | {"random": torch.get_rng_state()}, "checkpoint.pt")
    model[1].eps = 1e-3 if step >= int(options.get("fault", 9)) else 1e-5
    index = step - first * (lost == "data")
    optimizer.zero_grad()
    nn.functional.mse_loss(model(inputs[index]), targets[index]).backward()
    optimizer.step()
    scheduler.step()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    (folder / "train.py").write_text(SCRIPT)
    made = {}

    def run(options="", arguments=""):
        if (options, arguments) not in made:
            name = made[options, arguments] = folder / f"{len(made)}.closecall"
            done = record(folder, name.name, *options.split(), "train.py", *arguments.split())
            assert done.exit_code == 0, done.stderr
        return made[options, arguments]

    run("--steps 5")
    return run


def first_line(report):
    return " ".join(str(report).split("\n  ")[0].split())


@pytest.mark.parametrize("window", ["--steps 5", "--skip 3 --steps 2"])
def test_a_right_resume_is_found_by_its_weights(run, window):
    paths = run(window), run("", "lose=nothing")
    for report in (closecall.compare_recordings(*both) for both in (paths, paths[::-1])):
        assert report.verdict == "identical", report
        assert "Covers steps 3 to 4." in first_line(report)


@pytest.mark.parametrize(
    ("lost", "words"),
    [
        ("state", "the optimizer's state"),
        ("schedule", "the schedule"),
        ("random", "the random state"),
        ("data", "its place in the data"),
    ],
)
def test_a_resume_says_what_it_lost(run, lost, words):
    report = closecall.compare_recordings(run("--steps 5"), run("", f"lose={lost}"))
    assert report.verdict == "different"
    assert first_line(report).endswith(f"resumes the reference, but lost {words}."), report


@pytest.mark.parametrize("steps", [2, 3])
def test_a_resume_beyond_the_recording_names_the_window(run, steps):
    report = closecall.compare_recordings(run(f"--steps {steps}"), run("", "lose=nothing"))
    assert report.verdict == "inconclusive"
    assert "--skip 3" in str(report)


def test_a_resume_that_lost_its_weights_is_different(run):
    report = closecall.compare_recordings(run("--skip 3 --steps 2"), run("", "lose=weights"))
    assert (report.verdict, report.culprit.phase) == ("different", "state"), report


@pytest.mark.parametrize("fault", [1, 4])
def test_a_later_window_counts_steps_from_the_start(run, fault):
    window = "--skip 3 --steps 2"
    report = closecall.compare_recordings(run(window), run(window, f"fault={fault}"))
    assert (report.verdict, report.culprit.module) == ("different", "1"), report
    assert report.culprit.step == max(fault, 3)


def test_skipping_every_step_is_an_error(run):
    done = record(run("--steps 5").parent, "none", "--skip", "50", "train.py")
    assert (done.exit_code, "ended after 9 steps" in done.stderr) == (2, True), done.stderr


def scheduled(path, make):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = make(optimizer)
    if scheduler and not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
    train(path, model, optimizer)
    assert not scheduler or scheduler.last_epoch <= 2


def halving(every):
    return lambda optimizer: lr_scheduler.StepLR(optimizer, every, 0.5)


def plateau(patience):
    return lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=patience)


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize(
    ("reference", "candidate", "verdict", "words"),
    [
        (halving(50), halving(60), "different", "step_size is 50"),
        (halving(50_000), halving(60_000), "different", "step_size is 50000"),
        (plateau(10), plateau(2), "different", "patience"),
        (halving(50), lambda _: None, "inconclusive", "only the reference steps a scheduler"),
        (
            halving(50),
            lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.5 ** (step // 50)),
            "identical",
            "Covers steps 0 to 1.",
        ),
    ],
)
def test_a_schedule_that_parts_later_is_seen(both, reference, candidate, verdict, words):
    report = both(scheduled, reference, candidate)
    assert report.verdict == verdict, report
    assert words in " ".join(str(report).split())


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize("beside", ["plateau", "decay"])
@pytest.mark.parametrize("times", [0, 1, 2])
def test_each_of_two_schedulers_keeps_its_own_pace(both, beside, times):
    def program(path, times):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        stepped, watching = [halving(50)(optimizer)] * times, plateau(10)(optimizer)
        if beside == "decay":
            stepped.append(lr_scheduler.ExponentialLR(optimizer, 0.999))
        optimizer.register_step_post_hook(lambda *_: [own.step() for own in stepped])
        train(path, model, optimizer)
        assert watching.last_epoch == 0

    assert both(program, 1, times).passed == (times == 1)


@pytest.mark.parametrize(("momentum", "verdict"), [(0.9, "identical"), (0.8, "different")])
def test_settings_are_compared_weight_by_weight_before_they_act(both, momentum, verdict):
    def program(path, setting):
        model = mlp()
        groups = [
            {"params": model[0].parameters(), "momentum": setting or 0.9},
            {"params": model[1:].parameters(), "momentum": 0.5},
        ]
        train(path, model, torch.optim.SGD(groups[::-1] if setting else groups, 0.1), steps=1)

    assert both(program, None, momentum).verdict == verdict
