"""What the checks of files share. Another runtime runs them."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from closecall.backends.registry import open_side
from closecall.comparison.arguments import make_job
from closecall.judge.comparison import Options
from closecall.language_models.checks import Checks
from closecall.language_models.loading import Model
from closecall.language_models.weights import drawn_at_random
from closecall.types.roles import CANDIDATE, ROLES
from closecall.types.trace import RunRequest

# A file gives the logits of every position. The judge holds about ten float64 copies of them.
_MOST_LOGITS = 1.5e8


class FileChecks(Checks):
    def __init__(self, reference: Model, path: Path, texts: Sequence[str], options: Options):
        super().__init__(reference, texts, options)
        self.path = path
        self.most_tokens = _MOST_LOGITS / reference.config.vocab_size
        self.coverage |= drawn_at_random(reference)


def results_of(side: object, *args: Tensor, **kwargs: Tensor) -> list[Tensor]:
    """From one plain run."""
    job = make_job(args, kwargs, loss=None, select=None, backward=False, seed=0)
    with open_side(ROLES[CANDIDATE], side, job) as opened:
        return [result.real for result in opened.run(RunRequest(backward=False)).results.values()]
