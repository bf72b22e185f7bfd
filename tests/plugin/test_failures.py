"""What pytest shows and saves when a comparison fails."""

import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from closecall.pytest_plugin.names import file_stem

FAILURES = """
import os, pytest, torch, closecall

x = torch.linspace(-1, 1, 9)

def differ():
    closecall.assert_same(torch.sin, torch.tanh, x)

def test_plain():
    closecall.assert_same(torch.sin, torch.cos, x)  # the user's line

def test_passes():
    closecall.assert_same(torch.sin, torch.sin, x)

def test_expected():
    with pytest.raises(AssertionError):
        differ()

@pytest.mark.xfail
def test_known():
    differ()

def test_unrelated():
    assert 1 == 2

@pytest.mark.parametrize("name", ["../<a>", "../<A>"])
def test_named(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    differ()

@pytest.fixture
def fails_later():
    yield
    differ()

def test_four_times(subtests, fails_later):
    for index in range(2):
        with subtests.test(index=index):
            differ()
    differ()

def test_wrapped():
    try:
        differ()
    except AssertionError as error:
        raise RuntimeError("layer 3") from error

def test_by_hand():
    report = alias = closecall.compare(torch.sin, torch.exp, x)
    assert report.passed

def test_too_strict():
    closecall.assert_same(lambda x: x, lambda x: x / 49 * 49, torch.rand(999), allow="identical")
"""


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_failures_are_shown_and_saved(pytester, run_pytest, workers):
    pytester.makepyfile(test_port=FAILURES)
    result = run_pytest("--closecall-report", "out/reports", "-n", str(workers))
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(
        [
            ">*closecall.assert_same(torch.sin, torch.cos, x)  # the user's line",
            "E*AssertionError: DIFFERENT*",
            "E*Starts in*",
            "test_port.py:9: AssertionError",
        ]
    )
    result.stdout.no_fnmatch_line("*closecall/comparison/*")
    result.stdout.fnmatch_lines(["*- closecall report -*", "DIFFERENT*"])
    result.stdout.fnmatch_lines(["E*This fails because allow='identical'."])

    saved = sorted((pytester.path / "out" / "reports").iterdir())
    tests = Counter(re.match(r"test_port-py-test_(\w+)", path.name)[1] for path in saved)
    assert tests == Counter(plain=1, named=2, four_times=4, wrapped=1, by_hand=1, too_strict=1)
    for path in saved:
        verdict = "rounding" if "too_strict" in path.name else "different"
        assert f"{verdict}: {path}" in result.outlines
        assert re.search(rf"(?is)<html.*{verdict}", path.read_text())


def test_a_file_for_a_folder_is_bad_usage(pytester, run_pytest):
    result = run_pytest(f"--closecall-report={pytester.makefile('.txt', 'taken')}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*is a file. Give a folder."])


def test_other_tests_do_not_pay_for_torch(pytester, run_pytest):
    pytester.makepyfile(
        """
        import sys

        def test_fails():
            assert 1 == 2

        def test_after():
            assert "closecall.pytest_plugin" in sys.modules
            assert not {"torch", "numpy"} & sys.modules.keys()
        """
    )
    # Other plugins may import either.
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "closecall.pytest_plugin"}
    run_pytest("--closecall-report", "reports", **alone).assert_outcomes(failed=1, passed=1)
    assert not (pytester.path / "reports").exists()


@given(st.lists(st.text(st.characters(), max_size=300), min_size=2, max_size=2, unique=True))
def test_file_names_are_safe_and_distinct(ids):
    stems = [file_stem(text) for text in (*ids, ids[0] + "a", ids[0] + "A")]
    assert all(re.fullmatch(r"\w[\w-]{0,99}", stem, re.ASCII) for stem in stems)
    assert stems[0].lower() != stems[1].lower()
    assert stems[2].lower() != stems[3].lower()
