"""Write a trained model and its training state to a temporary export directory."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import call
from pathlib import Path

from pipeline.common.concurrency import map_in_parallel
from pipeline.datasets.feature_table import FeatureTable
from pipeline.datasets.lineage.record import DataLineage
from pipeline.datasets.splits import DatasetSplits
from pipeline.export.model_version import STATE_SUBDIRECTORY
from pipeline.export.serving_model import ServingModel
from pipeline.export.writer import write_saved_model
from pipeline.registry.counter_files import write_counter_states
from pipeline.registry.lineage_files import write_lineage
from pipeline.registry.model_registry import MODEL_SUBDIRECTORY
from pipeline.registry.state import write_feature_tables, write_state
from pipeline.training.preparation import TrainedModel
from pipeline.validation.export_validation import CheckedExport, check_export


def export_model(
    model: TrainedModel,
    tables: Sequence[FeatureTable],
    splits: DatasetSplits,
    lineage: DataLineage,
    export_directory: Path,
) -> AbstractContextManager[CheckedExport]:
    """Write the SavedModel and the state for warm starts. Return a context that checks parity."""
    model_directory = export_directory / MODEL_SUBDIRECTORY
    state_directory = export_directory / STATE_SUBDIRECTORY
    serving_model = ServingModel.from_trained_model(model, splits.spec).with_feature_tables(tables)
    serving_model = serving_model.with_counter_tables(splits.counters.tables)
    writers = (
        partial(write_saved_model, serving_model, model_directory),
        partial(write_state, state_directory, model),
    )
    map_in_parallel(call, writers)
    write_lineage(state_directory, lineage)
    write_feature_tables(state_directory, tables, splits.spec)
    write_counter_states(state_directory, splits.counters.states, splits.spec)
    parity_rows = next(batch for batch in splits.valid or splits.train_sample if len(batch))
    return check_export(model_directory, serving_model, parity_rows)
