import pytest


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    """In a process of its own: pytester would unload the modules that torch imports late."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run(*arguments, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return pytester.runpytest_subprocess(
                "-p", "no:hypothesispytest", *arguments, timeout=300
            )

    return run
