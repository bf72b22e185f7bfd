"""One model, passed through a chain of steps."""

import dataclasses
import tempfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from closecall.align.names import Names
from closecall.backends.job import Job
from closecall.comparison.arguments import make_job, make_options
from closecall.host.global_state import seeded_and_restored
from closecall.host.progress import Progress
from closecall.judge.comparison import Options
from closecall.report.report import Report
from closecall.stages.checks import Checker
from closecall.stages.conclusion import Check, Outcome, conclude, is_broken, keeps_the_maths
from closecall.stages.copies import faithful_copy, guarded, require_copyable
from closecall.stages.products import Product, product_of
from closecall.stages.round_trips import RoundTrip
from closecall.types.errors import Error, SideError
from closecall.types.finding import Finding, Verdict

Stages = Mapping[str, Callable[[Any], Any]]


def compare_stages(
    model: Any,
    stages: Stages,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[[Any], Any] | None = None,
    select: Callable[[Any], Any] | None = None,
    backward: bool | None = None,
    names: Names | None = None,
    min_effect: float = 0.0,
    seed: int = 0,
) -> Report:
    """Pass a model through named steps, and name the first one that breaks it.

        stages = {"half": lambda model: model.half(), "save": closecall.round_trip("torchscript")}
        print(closecall.compare_stages(model, stages, (x,)))

    The first stage gets a copy of `model`, and each other what the stage before it returned: a
    model, a dict of tensors, a path, or anything else. Each result is compared with the original,
    in its tensors and, if it can be run, in its behaviour. The options are those of `compare`.
    """
    if not isinstance(stages, Mapping) or not stages:
        raise Error('stages must map names to functions, as in {"copy": copy.deepcopy}.')
    for name, stage in stages.items():
        if not isinstance(name, str) or not callable(stage):
            raise Error(
                f"stages has {name!r}: {type(stage).__name__}. "
                "Each entry must be a name, and a function of what the stage before returned."
            )
    job = make_job(args, kwargs, loss=loss, select=select, backward=backward, seed=seed)
    options = make_options(backward=backward, names=names, min_effect=min_effect)
    require_copyable(model)
    # A stage can reach the caller's model through its closure, so copies alone do not keep it safe.
    with guarded(model), tempfile.TemporaryDirectory(prefix="closecall-") as folder:
        return Report(_walk(model, stages, job, options, Path(folder)))


def _walk(model: Any, stages: Stages, job: Job, options: Options, folder: Path) -> Finding:
    checker = Checker(product_of(faithful_copy(model), folder), job, options)
    value = faithful_copy(model)
    given, given_check = product_of(value, folder), Check()
    # The latest model in memory that was sound.
    sound: Product | None = None
    outcomes: list[Outcome] = []
    with Progress() as progress:
        for name, stage in stages.items():
            progress.say(f"stage {name}")
            try:
                returned = _apply(name, stage, value, job, folder)
            except SideError as error:
                if not is_broken(outcomes):
                    raise
                outcomes.append(Outcome(name, "-", error=str(error)))
                break
            product = product_of(returned, folder)
            check = checker.check(product)
            after = None
            if given.live and returned is not value:
                after = _worse(checker.check(given), given_check)
            if sound and after is None and keeps_the_maths(outcomes):
                check = _against_latest(check, checker, sound, product)
            outcomes.append(Outcome(name, product.label, check, after))
            if product.live and product.state is not None and keeps_the_maths(outcomes):
                sound = product
            value, given, given_check = returned, product, check
    return conclude(outcomes, list(stages)[len(outcomes) :], checker.notes)


def _apply(name: str, stage: Callable[[Any], Any], value: Any, job: Job, folder: Path) -> Any:
    # Not the user's own seed: a model that is built anew and never loaded would get the original's
    # weights from it, and pass.
    with seeded_and_restored(zlib.crc32(f"{job.seed} {name}".encode())):
        try:
            return stage.run(value, job, folder) if isinstance(stage, RoundTrip) else stage(value)
        except (Exception, SystemExit) as error:
            hint = (
                " It was given None, which the stage before it returned." if value is None else ""
            )
            what = f": {error}" if isinstance(error, Error) else f" {type(error).__name__}: {error}"
            raise SideError(f"Stage {name!r} raised{what}{hint}") from error


def _worse(now: Check, then: Check) -> Finding | None:
    before = then.finding.verdict if then.finding else Verdict.IDENTICAL
    return now.finding if now.finding and now.finding.verdict.severity > before.severity else None


def _against_latest(check: Check, checker: Checker, sound: Product, product: Product) -> Check:
    """Damage is explained best by the layout in memory that the model last had."""
    if check.state is None or check.state.verdict is not Verdict.DIFFERENT:
        return check
    nearer = checker.state(sound, product)
    same = nearer and nearer.verdict is Verdict.DIFFERENT and nearer.culprit == check.state.culprit
    return dataclasses.replace(check, state=nearer) if same else check
