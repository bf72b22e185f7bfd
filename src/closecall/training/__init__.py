"""Two models, or two optimizers, over many steps."""

from collections.abc import Iterable
from typing import Any

import torch

from closecall.align.names import Names
from closecall.comparison.arguments import make_job, make_options
from closecall.host.global_state import seeded_and_restored
from closecall.host.progress import Progress
from closecall.report.report import Report
from closecall.training.batches import Batches, StepInput
from closecall.training.conclusion import conclude
from closecall.training.lockstep import Lockstep
from closecall.training.log import Log
from closecall.training.models import Loss, Model
from closecall.training.recipe import Factory, PerSide, make_recipes
from closecall.types.errors import Error, SideError
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES

# Keeps the draws of one seed's steps from being those of the next seed's.
_SEEDS_APART = 1_000_003


def compare_training(
    reference: Any,
    candidate: Any,
    batches: Iterable[Any],
    *,
    loss: Loss,
    optimizer: PerSide[Factory],
    scheduler: PerSide[Factory | None] = None,
    accumulate: PerSide[int] = 1,
    clip: PerSide[float | Factory | None] = None,
    scaler: PerSide[Factory | None] = None,
    steps: int | None = None,
    names: Names | None = None,
    min_effect: float = 0.0,
    seed: int = 0,
    thorough: bool = False,
) -> Report:
    """Tell whether two training runs differ by rounding or by a bug, and at which step.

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
        optimizer: Parameters -> optimizer. This and the next four may each be a pair, with the
            reference's first.
        scheduler: Optimizer -> scheduler. It is stepped after every update.
        accumulate: How many batches make one step. With `(1, 4)`, the reference gets four batches
            joined into one, and the candidate gets them one by one.
        clip: The largest norm of the gradients, or a function of the parameters that clips them.
        scaler: A function that makes a `GradScaler`.
        steps: How many steps to take, starting `batches` over if need be. By default, one pass.
        names: Candidate name -> reference name, for tensors or whole modules.
        min_effect: Other maths below this multiple of the rounding noise sets `passed`.
        seed: Seeds each step's random draws, and those made while reading `batches`.
        thorough: Judge every step, unless both sides ran the same ops and got the same bits.
    """
    if not callable(loss):
        raise Error(f"loss is a {type(loss).__name__}. Give a function of (model, batch).")
    if isinstance(loss, torch.nn.Module) and type(loss).__module__.startswith("torch."):
        raise Error(
            f"loss is a {type(loss).__name__}, but it is called as loss(model, batch). "
            "Wrap it: lambda model, batch: criterion(model(batch[0]), batch[1])."
        )
    if torch.is_inference_mode_enabled():
        raise Error("Nothing can train under torch.inference_mode(). Call this outside it.")
    seed = make_job((), None, loss=None, select=None, backward=True, seed=seed).seed
    options = make_options(backward=True, names=names, min_effect=min_effect)
    recipes = make_recipes(
        optimizer=optimizer, scheduler=scheduler, accumulate=accumulate, clip=clip, scaler=scaler
    )
    per_step = max(recipe.accumulate for recipe in recipes)
    source, log = Batches(batches, steps, per_step), Log()
    models = (
        Model(ROLES[REFERENCE], reference, loss, recipes[REFERENCE], per_step),
        Model(ROLES[CANDIDATE], candidate, loss, recipes[CANDIDATE], per_step),
    )
    try:
        with seeded_and_restored(seed), torch.enable_grad(), Progress() as progress:
            _train(Lockstep(models, options, log, thorough=thorough), source, seed, progress)
    except SideError as error:
        raise SideError(f"Step {log.steps}: {error}") from error.__cause__
    except KeyboardInterrupt:
        log.interrupted = True
    finally:
        for model in models:
            model.original.restore()
    return Report(conclude(log, source.coverage))


def _train(lockstep: Lockstep, source: Batches, seed: int, progress: Progress) -> None:
    numbered = enumerate(source)
    while True:
        with lockstep.between_steps():
            found = next(numbered, None)
        if found is None:
            return
        step, batch = found
        progress.say(f"training, step {step}")
        if not lockstep.advance(StepInput(batch, (seed * _SEEDS_APART + step) % 2**63)):
            return
