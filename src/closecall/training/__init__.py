"""Two models, or two optimizers, over many steps."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from closecall.align.names import Names
from closecall.comparison.arguments import make_job
from closecall.host.global_state import seeded_and_restored
from closecall.host.progress import Progress
from closecall.judge.comparison import Options
from closecall.report.report import Report
from closecall.training.batches import Batches
from closecall.training.conclusion import conclude
from closecall.training.lockstep import Lockstep
from closecall.training.log import Log
from closecall.training.models import Loss, Model
from closecall.training.optimizers import Factory
from closecall.types.errors import Error, SideError
from closecall.types.roles import ROLES

# Keeps the draws of one seed's steps from being those of the next seed's.
_SEEDS_APART = 1_000_003


def compare_training(
    reference: Any,
    candidate: Any,
    batches: Iterable[Any],
    *,
    loss: Loss,
    optimizer: Factory | tuple[Factory, Factory],
    steps: int | None = None,
    names: Names | None = None,
    min_effect: float = 0.0,
    seed: int = 0,
    thorough: bool = False,
) -> Report:
    """Tell whether two training runs part by rounding or by a bug, and at which step.

        report = closecall.compare_training(
            model, fused_model, loader,
            loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
            optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-3),
        )

    The candidate starts every step from the reference's weights, buffers and optimizer state, so
    that each step is judged alone. Ctrl-C gives the report so far. The models come back untouched.

    Args:
        reference: A module, or a callable that uses modules.
        candidate: The one that should train alike. It may be the reference, to compare optimizers.
        batches: Any iterable. It is read as the steps need it.
        loss: (model, batch) -> scalar.
        optimizer: Parameters -> optimizer, or a pair of such functions, the reference's first.
        steps: How many steps to take, starting `batches` over if need be. By default, one pass.
        names: Candidate name -> reference name, for tensors or whole modules.
        min_effect: Other maths below this multiple of the rounding noise sets `passed`.
        seed: Seeds each step's random draws, and those made while reading `batches`.
        thorough: Judge in full every step whose bits differ, however small the difference.
    """
    if not callable(loss):
        raise Error(f"loss is a {type(loss).__name__}. Give a function of (model, batch).")
    if isinstance(loss, torch.nn.Module) and type(loss).__module__.startswith("torch."):
        raise Error(
            f"loss is a {type(loss).__name__}, but it is called as loss(model, batch). "
            "Wrap it: lambda model, batch: criterion(model(batch[0]), batch[1])."
        )
    if not isinstance(min_effect, int | float) or not 0 <= min_effect < torch.inf:
        raise Error(f"min_effect is {min_effect!r}. Give a multiple of the noise, from 0 up.")
    if torch.is_inference_mode_enabled():
        raise Error("Nothing can train under torch.inference_mode(). Call this outside it.")
    seed = make_job((), None, loss=None, select=None, backward=True, seed=seed).seed
    factories, source, log = _factories(optimizer), Batches(batches, steps), Log()
    options = Options(backward=True, names=names, min_effect=min_effect)
    models = Model(ROLES[0], reference, loss), Model(ROLES[1], candidate, loss)
    try:
        with seeded_and_restored(seed), torch.enable_grad(), Progress() as progress:
            lockstep = Lockstep(models, factories, options, log, thorough=thorough)
            for step, batch in enumerate(source):
                progress.say(f"training, step {step}")
                if not lockstep.advance(batch, (seed * _SEEDS_APART + step) % 2**63):
                    break
    except SideError as error:
        raise SideError(f"Step {log.steps}: {error}") from error.__cause__
    except KeyboardInterrupt:
        log.interrupted = True
    finally:
        for model in models:
            model.original.restore()
    return Report(conclude(log, source.shortfall))


def _factories(optimizer: Any) -> tuple[Factory, Factory]:
    pair: tuple[Callable[..., Any], ...]
    pair = tuple(optimizer) if isinstance(optimizer, tuple | list) else (optimizer, optimizer)
    if len(pair) != 2 or not all(map(callable, pair)):
        found = type(optimizer).__name__
        if isinstance(optimizer, tuple | list):
            found += f" of {len(pair)}: {', '.join(type(given).__name__ for given in pair)}"
        raise Error(
            f"optimizer is a {found}. "
            "Give a function that makes a new one, or a pair of such functions: "
            "lambda parameters: torch.optim.SGD(parameters, lr=0.01)."
        )
    return pair[0], pair[1]
