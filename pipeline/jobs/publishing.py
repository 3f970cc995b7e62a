"""Act on the gate's result: publish the export, or set it aside and raise."""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pipeline.common.checks import CheckResult, list_failures
from pipeline.common.errors import ModelRejectedError
from pipeline.common.logging import get_logger
from pipeline.config.model_card import ModelCard
from pipeline.evaluation.check_summary import describe_rejection
from pipeline.evaluation.report.page import render_report
from pipeline.export.model_version import STATE_SUBDIRECTORY, ModelVersion
from pipeline.export.paths import MODEL_CARD_FILE, REPORT_FILE, VALIDATION_FILE
from pipeline.jobs.options import RunOptions
from pipeline.registry.errors import ConcurrentPublishError
from pipeline.registry.model_registry import MODEL_SUBDIRECTORY, ModelRegistry
from pipeline.training.checkpoints import Checkpoint
from pipeline.validation.results import ValidationResult

logger = get_logger(__name__)


def publish_or_reject(
    registry: ModelRegistry,
    export_directory: Path,
    card: ModelCard,
    result: ValidationResult,
    options: RunOptions,
) -> ModelVersion:
    """Publish the temporary `export_directory` as the next version. Call under the registry's lock.

    Raises:
        ModelRejectedError: A check failed that `options` does not accept. The model is stored for
            inspection, where no server loads it.
    """
    card = copy.replace(card, change=result.comparison)
    if result.seconds is not None:
        card = copy.replace(card, run=copy.replace(card.run, gate_seconds=result.seconds))
    results = result.results
    failures = list_failures(results)
    if blocking_failures := [item for item in failures if item.name not in options.accepted_checks]:
        _write_extra_assets(export_directory, card, results)
        # `evaluate` needs the state for a point-in-time join.
        has_timed_table = any(table.time for table in card.config.tables.values())
        path = registry.store_rejected_export(export_directory, with_state=has_timed_table)
        raise ModelRejectedError(
            describe_rejection(blocking_failures, path), results=results, path=path
        )
    for failure in failures:
        flag = "--force" if options.force else f"--accept {failure.name}"
        logger.warning(f"Publishing because of {flag}, although {failure.message}.")

    if result.history:
        result.history.write_state(export_directory / STATE_SUBDIRECTORY)
    number = registry.get_next_number()
    _write_extra_assets(export_directory, copy.replace(card, version=number), results)
    version = registry.publish_version(export_directory, number, options.stage)
    if options.keep_versions:
        registry.prune_versions(options.keep_versions)
    return version


@contextmanager
def discard_checkpoint_when_final(checkpoint: Checkpoint) -> Iterator[None]:
    """Delete `checkpoint` once the block publishes or rejects the model, or must restart.

    After any other failure it remains, so that running the command again does not repeat training.
    """
    try:
        yield
    except ModelRejectedError, ConcurrentPublishError:
        checkpoint.discard_files()
        raise
    checkpoint.discard_files()


def _write_extra_assets(
    export_directory: Path, card: ModelCard, results: Sequence[CheckResult]
) -> None:
    """Write `card`, the gate's `results` and the report of both beside the SavedModel."""
    text_by_file = {
        MODEL_CARD_FILE: card.model_dump_json(indent=1),
        VALIDATION_FILE: json.dumps([result.to_json() for result in results], indent=1),
        REPORT_FILE: render_report(card, results),
    }
    for file, text in text_by_file.items():
        (export_directory / MODEL_SUBDIRECTORY / file).write_text(text, "utf-8")
