"""Find the baseline, which is the live version, and load what a new run needs from it."""

from pipeline.common.checks import Check
from pipeline.common.errors import ArtifactError, ConfigError, UserError, build_rejection
from pipeline.common.logging import get_logger
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.baseline import BaselineState
from pipeline.export.model_version import ModelVersion
from pipeline.export.paths import GRAPH_FILE
from pipeline.jobs.options import RunOptions
from pipeline.registry.counter_files import read_counter_states
from pipeline.registry.errors import ConcurrentPublishError
from pipeline.registry.lineage_files import read_lineage
from pipeline.registry.model_registry import ModelRegistry
from pipeline.validation.daily_statistics import build_rate_references
from pipeline.validation.run_history import RunHistory

logger = get_logger(__name__)


def find_baseline(registry: ModelRegistry, options: RunOptions) -> ModelVersion | None:
    """Return the live version, unless it is the demo model or is accepted as unreadable."""
    if (registry.directory / GRAPH_FILE).exists():
        raise ConfigError(
            f"{registry.directory} is one version. Pass its parent directory as --export-dir.",
            setting="--export-dir",
            path=registry.directory,
        )
    live = registry.get_live_version()
    try:
        if live and not live.card.demo:
            return live
    except UserError as error:
        if Check.BASELINE_UNREADABLE not in options.accepted_checks:
            raise ArtifactError(
                f"{error} The new model cannot be compared with it: use another --export-dir, or "
                "pass --accept baseline_unreadable.",
                path=error.path,
            ) from error
    if options.warm_start:
        logger.warning(
            f"There is no version in {registry.directory} to continue from. Training from scratch."
        )
    return None


def warn_if_staged(registry: ModelRegistry) -> None:
    """Warn that a warm start continues from the live version, if another one is staged."""
    if staged := registry.get_staged_version():
        logger.warning(
            f"Version {staged.number} is only staged, so this run does not continue from it. To "
            "keep what it learned, promote it first, or give this run its rows or tables too."
        )


def require_same_weights(
    registry: ModelRegistry, live: ModelVersion | None, previous: ModelVersion | None
) -> None:
    """Raise unless `live` is `previous`, which a warm start continued from, or a refresh of it.

    `--force` does not override this: publishing would lose a day's data, or undo a rollback.

    Raises:
        ModelRejectedError: `previous` was rolled back.
        ConcurrentPublishError: Another run has trained the weights of `live`.
    """
    try:
        live = live if live and not live.card.demo else None
    except UserError:
        return  # The gate reports a live version that cannot be read.
    rolled_back_numbers = [version.number for version in registry.list_rolled_back_versions()]
    if previous and (
        not live or live.number < previous.number or previous.number in rolled_back_numbers
    ):
        raise build_rejection(
            Check.BASELINE_ROLLED_BACK,
            f"version {previous.number} was rolled back while this run continued from it, so "
            "nothing was published. Run it again to continue from the live version.",
        )
    if live and (not previous or live.card.weights_version != previous.card.weights_version):
        raise ConcurrentPublishError


def load_baseline_state(
    baseline: ModelVersion | None, spec: ModelSpec, options: RunOptions
) -> BaselineState:
    """Return the lineage and run history of `baseline`, as far as they apply to `spec`.

    If `baseline_unreadable` is accepted, corrupt state counts as no state.
    """
    if not baseline:
        return BaselineState()

    baseline_spec = baseline.card.config
    try:
        lineage = read_lineage(baseline)
        history = RunHistory.from_version(baseline).restrict_to_spec(spec, baseline_spec)
    except UserError:
        if Check.BASELINE_UNREADABLE in options.accepted_checks:
            return BaselineState()
        raise
    rates = dict(history.calibrated_rates)
    main_rate = rates.pop(spec.label, None)
    return BaselineState(
        lineage=lineage,
        hourly_statistics=history.hourly_statistics,
        reference_holdout=history.reference_holdout,
        is_warm_start=options.warm_start,
        watermark=baseline.card.labels_as_of,
        may_skip_labels=Check.DELAYED_LABELS_MISSING in options.accepted_checks,
        positive_rate=main_rate.mean if main_rate else baseline.card.valid.observed_rate,
        auxiliary_rates=rates,
        rate_references={
            name: build_rate_references(history.days, name) for name in spec.label_names
        },
        counters=read_counter_states(baseline, spec) if options.warm_start else {},
    )
