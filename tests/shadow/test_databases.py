import pytest

pytestmark = pytest.mark.slow

# They return a Python bool, which has no shadow.
_PYTHON_RESULTS = {"allclose", "equal"}
# They start from `torch.tensor([...])`, which rounds its digits before any op sees them.
_ROUNDED_CONSTANTS = {
    f"signal.windows.{name}"
    for name in ("blackman", "general_cosine", "general_hamming", "hamming", "nuttall")
}


def test_no_op_raises_a_false_alarm():
    from tests.shadow.alarms import verdicts

    found = verdicts()
    # These compile for CUDA whatever device they are given.
    assert all(name.startswith("jiterator") for name in found.pop("error", []))
    # The sample of one op in six is empty, or outside its domain.
    assert len(found.pop("nothing to compare", [])) < len(found["rounding"]) / 2
    assert found.keys() == {"identical", "rounding"}, {v: names[:20] for v, names in found.items()}


def test_coverage_of_pytorchs_own_databases():
    # Imported here because the databases take seconds to load, and change global flags.
    from tests.shadow import sweep

    for title in sweep.SUITES:
        tally = sweep.run_suite(title)
        report = sweep.describe(title, tally)
        assert not tally[sweep.Outcome.CRASHED], report
        assert not tally[sweep.Outcome.DISTURBED], report
        assert tally[sweep.Outcome.WRONG].keys() <= _ROUNDED_CONSTANTS, report
        assert tally[sweep.Outcome.UNSHADOWED].keys() <= _PYTHON_RESULTS, report
        assert not tally[sweep.Outcome.ADRIFT], report
        assert tally[sweep.Outcome.COVERED], report
