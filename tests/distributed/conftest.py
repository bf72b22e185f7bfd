import contextlib

import pytest

from closecall.backends.distributed import side


@pytest.fixture(scope="module")
def _kept_ranks():
    with contextlib.ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def shared_ranks(_kept_ranks, monkeypatch):
    """Starting ranks costs far more than a comparison, so a file's tests reuse theirs."""
    (stack, kept), start = _kept_ranks, side.ranks_of

    @contextlib.contextmanager
    def reused(role, spec):
        key = spec.target, spec.world_size
        if key not in kept:
            kept[key] = stack.enter_context(start(role, spec))
        try:
            yield kept[key]
        except BaseException:
            kept.clear()
            stack.close()
            raise

    monkeypatch.setattr(side, "ranks_of", reused)
