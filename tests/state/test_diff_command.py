"""`closecall diff`."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from closecall.cli import app
from tests.state.models import weights

STATE = weights()


@pytest.fixture
def diff(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"model": STATE, "ema": weights(1)}, "a.pt")

    def run(candidate, *options):
        save_file(candidate, "b.safetensors")
        return CliRunner().invoke(app, ["diff", "a.pt", "b.safetensors", *options])

    return run


@pytest.mark.parametrize(
    ("change", "verdict", "code"),
    [
        (torch.clone, "identical", 0),
        (torch.Tensor.half, "rounding", 0),
        (lambda tensor: tensor.half().float(), "imprecise", 1),
        (torch.zeros_like, "different", 1),
        (lambda tensor: tensor.nextafter(tensor + 1), "inconclusive", 3),
    ],
)
def test_exit_code_and_json(diff, change, verdict, code):
    result = diff({name: change(tensor) for name, tensor in STATE.items()}, "--json")
    assert (json.loads(result.stdout)["verdict"], result.exit_code) == (verdict, code)


def test_key_and_output(diff, tmp_path):
    result = diff(weights(1), "--key", "ema", "--output", "report.md")
    assert result.exit_code == 0
    assert "ema of a.pt" in (tmp_path / "report.md").read_text()


def test_bad_input_goes_to_stderr_with_code_2(diff):
    result = diff(STATE, "--key", "teacher")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "a.pt has no tensors under 'teacher'. Its keys: model, ema." in result.stderr


def test_names_stay_text(diff):
    result = diff(STATE | {"\x1b[2J[bold]x": torch.ones(2)})
    assert "\\x1b[2J[bold]x" in result.stdout


def test_help_does_not_import_torch():
    code = (
        "import sys; from closecall.cli import app; "
        "app(['diff', '--help'], standalone_mode=False); print('torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "--trust" in result.stdout
    assert result.stdout.endswith("False\n")
