"""The command line, in real processes."""

import json
import os
import pty
import subprocess
import sys

import pytest

HEADER = "import torch\n"


def closecall(*arguments, **options):
    command = [sys.executable, "-m", "closecall", *map(str, arguments)]
    return subprocess.run(command, **{"capture_output": True, "text": True} | options, check=False)


@pytest.fixture
def case_file(tmp_path):
    def write(candidate, extra=""):
        path = tmp_path / "my case.py"
        path.write_text(
            f"{HEADER}{extra}\ndef case():\n    torch.manual_seed(0)\n"
            f"    return dict(reference=lambda x: x / 3, candidate={candidate}, "
            "args=torch.randn(64))\n"
        )
        return path

    return write


def test_demo():
    done = closecall("demo")
    verdicts = [line.split()[0] for line in done.stdout.splitlines() if line[:2].isupper()]
    assert (done.returncode, [v for v in verdicts if v.isalpha()]) == (0, ["ROUNDING", "DIFFERENT"])
    assert "blocks.2.act" in done.stdout
    assert "allclose cannot see it" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr


def test_json_is_alone_on_stdout_and_can_be_saved(case_file, tmp_path):
    path = case_file("lambda x: x * (1 / 3)", "import os; print('noise'); os.system('echo more')")
    done = closecall("run", path, "--json", "--output", tmp_path / "report.json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["schema"], report["verdict"]) == (0, 1, "rounding")
    assert json.loads((tmp_path / "report.json").read_text()) == report
    assert "noise" in done.stderr


def test_a_terminal_gets_colour(case_file):
    ours, theirs = pty.openpty()
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm"}
    done = closecall(
        "run", case_file("lambda x: x / 4"), capture_output=False, stdout=theirs, env=environment
    )
    shown = os.read(ours, 4096).decode()
    for descriptor in (ours, theirs):
        os.close(descriptor)
    assert done.returncode == 1
    assert "\x1b[1;31mDIFFERENT" in shown


def test_a_side_that_raises_shows_the_users_lines_only(case_file):
    done = closecall("run", case_file("lambda x: x.missing"))
    assert (done.returncode, done.stdout) == (2, "")
    assert "The candidate raised: AttributeError" in done.stderr
    assert "my case.py:5" in done.stderr
    assert "Traceback" not in done.stderr
    assert "torch_side" not in done.stderr


def test_help_and_import_leave_torch_alone():
    code = "import sys, closecall.cli; closecall.Error; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
    shown = closecall("--help").stdout
    assert "Exit codes" in shown
    assert not any(line.endswith("...") for line in shown.partition("Commands:")[2].splitlines())


def run_here(capfd, *arguments):
    from closecall.cli import app

    with pytest.raises(SystemExit) as stopped:
        app(list(map(str, arguments)))
    return stopped.value.code, *capfd.readouterr()


@pytest.mark.parametrize(
    ("candidate", "code"),
    [("lambda x: x / 3", 0), ("lambda x: (x / 3).half().float()", 1), ("lambda x: x", 1)],
)
def test_exit_codes(capfd, case_file, candidate, code):
    assert run_here(capfd, "run", case_file(candidate))[0] == code


def test_inconclusive_has_its_own_exit_code(capfd, tmp_path):
    path = tmp_path / "case.py"
    path.write_text(
        f"{HEADER}def case():\n"
        "    return dict(study='audit', side=torch.sin, args=torch.ones(3).double())\n"
    )
    assert run_here(capfd, "run", path)[0] == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"def case(:", "SyntaxError"),
        (b"\x00\xff", "Loading"),
        (b"", "defines no case()"),
        (b"import nowhere_to_be_found", "ModuleNotFoundError"),
        (b"raise SystemExit(0)", "SystemExit"),
        (b"def case(): return 1 / 0", "ZeroDivisionError"),
        (b"def case(): return 1, 2", "returned tuple, not a dict"),
        (b"def case(): return {'reference': abs}", "'candidate'"),
        (b"def case(): return {'reference': abs, 'candidate': abs, 'atol': 1}", "'atol'"),
        (b"def case(): return {'study': 'vibes'}", "Choose from: compare"),
    ],
)
def test_bad_case_files(capfd, tmp_path, content, message):
    path = tmp_path / "case.py"
    if content is not None:
        path.write_bytes(content)
    code, out, errors = run_here(capfd, "run", path)
    assert (code, out) == (2, "")
    assert message in errors
    assert "Traceback" not in errors


def test_an_unknown_output_format_is_refused_before_the_work(capfd, tmp_path):
    code, _, errors = run_here(capfd, "run", tmp_path / "absent.py", "--output", "report.pdf")
    assert code == 2
    assert ".json, .md, .html" in errors
