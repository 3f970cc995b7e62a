"""Make the staged version live, if the gate's result for it still applies."""

from pipeline.common.checks import Check, CheckResult
from pipeline.common.errors import build_rejection
from pipeline.common.logging import get_logger
from pipeline.datasets.feature_table import read_feature_table
from pipeline.export.model_version import STAGED_OVER_FILE, ModelVersion, get_table_path
from pipeline.jobs.options import RunOptions
from pipeline.registry.model_registry import ModelRegistry

logger = get_logger(__name__)


def promote_staged_version(registry: ModelRegistry) -> ModelVersion:
    """Make the staged version of `registry` live, and return it.

    If the live version was refreshed since, the staged weights are published with its tables.

    Raises:
        ArtifactError: No version is staged, or it does not load.
        ModelRejectedError: It was not validated against the live weights, or fails the checks of
            a refresh with the newer tables.
    """
    registry.require_staged_version()  # Fails before the lock would create the directory.
    with registry.acquire_lock():
        staged = registry.require_staged_version()
        result = check_staged_baseline(staged, registry)
        if not result.passed:
            raise build_rejection(
                result.name,
                f"version {staged.number} was not promoted: {result.message}. Stage it again.",
                path=staged.path,
            )
        live = registry.get_live_version()
        if not live or live.number < staged.number:
            return registry.promote_version(staged)
        version = _publish_with_live_tables(registry, staged, live)
    registry.unstage_version()
    return version


def check_staged_baseline(staged: ModelVersion, registry: ModelRegistry) -> CheckResult:
    """Check that `staged` was validated against the live version, or one that it refreshes."""
    if not (path := staged.find_state_file(STAGED_OVER_FILE)):
        path = staged.state_directory / STAGED_OVER_FILE
        message = f"{path} is missing, so the version that it was validated against is unknown"
        return CheckResult(Check.STAGED_BASELINE_UNKNOWN, False, message)
    previous, current = int(path.read_text()), registry.get_live_number()
    message = (
        f"the live version was {previous or 'none'} when it was staged, and is now "
        f"{current or 'none'}"
    )
    passed = previous == current or _has_only_newer_tables(registry, staged, previous)
    return CheckResult(Check.STAGED_BASELINE_CHANGED, passed, message)


def _has_only_newer_tables(
    registry: ModelRegistry, staged: ModelVersion, previous_number: int
) -> bool:
    """Return whether refreshes alone followed `previous_number`, replacing tables of `staged`."""
    live = registry.get_live_version()
    if not live or live.number < staged.number or not live.card.refreshed_from:
        return False
    rolled_back_numbers = [version.number for version in registry.list_rolled_back_versions()]
    if live.card.weights_version > previous_number or previous_number in rolled_back_numbers:
        return False
    return all(
        staged.card.tables[name].digest in (card.digest, *card.replaced)
        for name, card in live.card.tables.items()
        if name in staged.card.tables
    )


def _publish_with_live_tables(
    registry: ModelRegistry, staged: ModelVersion, live: ModelVersion
) -> ModelVersion:
    """Publish the weights of `staged` with the newer tables of `live`. Call under the lock."""
    from pipeline.jobs.refresh import publish_refresh  # imports TensorFlow

    spec = staged.card.config
    tables = []
    for name, card in live.card.tables.items():
        if name in spec.tables and staged.card.tables[name].digest != card.digest:
            path = get_table_path(live.state_directory, name, live.card.config)
            tables.append(read_feature_table(name, [live.find_table_file(name) or path], spec))
    if (
        spec.counters
        and live.card.counters != staged.card.counters
        and any(counter.refreshed_rows for counter in live.card.counters.values())
    ):
        logger.warning(
            f"Version {staged.number} has its own counters. To add the rows that version "
            f"{live.number} has counted since, run refresh --log on them again."
        )
    snapshots = {name: card.snapshots for name, card in live.card.tables.items()}
    # These tables have been through the checks against the table that they replaced.
    accepted = frozenset({Check.TABLE_TRUNCATED, Check.TABLE_KEYS, Check.TABLE_VALUES})
    options = RunOptions(registry.directory, accept=accepted)
    return publish_refresh(registry, staged, tables, snapshots, options, spec.validation)
