"""The settings of two loaded models, with the library's defaults filled in."""

from collections.abc import Iterable

from closecall.checkpoints.library_defaults import Settings, model_settings
from closecall.checkpoints.settings import Change, changes, judge_settings
from closecall.language_models.loading import Model
from closecall.types.coverage import Coverage
from closecall.types.finding import Finding
from closecall.types.wording import some

# These choose the code and the number format, which the later checks put to the test.
_TESTED_BY_RUNNING = frozenset(
    {"architectures", "auto_map", "model_type", "attn_implementation", "cache_implementation"}
    | {"dtype", "quantization_config"}
)


def compare_configs(reference: Model, candidate: Model) -> Finding:
    old, new = (_settings(model) for model in (reference, candidate))
    found = (own for own in changes(old, new) if _TESTED_BY_RUNNING.isdisjoint(own.path))
    return judged_changes(found).covering(Coverage(checked=(" and ".join(old),)))


def judged_changes(found: Iterable[Change]) -> Finding:
    """Both sides are run, so a setting that only one has need not be guessed at."""
    listed = [change for change in found if not change.is_unset]
    alone = [change.name for change in listed if not change.is_certain]
    skipped = (f"{some(alone)}: set on one side only",) if alone else ()
    certain = (change for change in listed if change.is_certain)
    return judge_settings(certain).covering(Coverage(skipped=skipped))


def _settings(model: Model) -> Settings:
    return model_settings(
        model.base.config, model.base.generation_config if model.is_causal else None
    )
