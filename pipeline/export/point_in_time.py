"""Scores logged rows with the side-table values of their own event times.

An export holds only each key's newest row, which may have been computed from the labels of the
rows that are being scored. Such rows are scored by the `ServingModel` and the full table instead.
"""

from collections.abc import Callable, Iterable
from functools import cache
from threading import Lock

import pyarrow as pa

from pipeline.config.feature_specs import TimeFeature
from pipeline.config.model_card import ModelCard
from pipeline.config.outputs import Scores
from pipeline.datasets.feature_table import FeatureTable
from pipeline.export.loader import LoadedModel
from pipeline.export.serving_model import ServingModel
from pipeline.io.batches import TIME_COLUMN
from pipeline.io.prediction_writer import PredictFunction


def build_point_in_time_predictor(
    loaded_model: LoadedModel,
    update_time: int | None,
    load_serving_model: Callable[[], ServingModel],
) -> PredictFunction:
    """Return a thread-safe function that scores parsed rows as of their `TIME_COLUMN`.

    Args:
        loaded_model: The export. It scores the batches for which its tables are current.
        update_time: The last update of a served table that has a `time`, or None if none has.
        load_serving_model: Returns the export's weights and tables. It is called at most once, for
            the first batch with an event time at or before `update_time`.
    """
    if update_time is None:
        return loaded_model.predict_batch
    lock, load_once = Lock(), cache(load_serving_model)

    def predict_batch(rows: pa.RecordBatch) -> Scores:
        if not _has_event_until(rows, update_time):
            return loaded_model.predict_batch(rows)
        with lock:
            model = load_once()
        return model.predict_point_in_time(rows)

    return predict_batch


def find_update_time(tables: Iterable[FeatureTable]) -> int | None:
    """Return the last update of those `tables` that are served and have a `time`, if any do."""
    times = (table.newest_time for table in tables if table.settings.served)
    return max((time for time in times if time is not None), default=None)


def get_recorded_update_time(card: ModelCard) -> int | None:
    """Like `find_update_time`, for the tables of `card`.

    A card of format 2 does not record it, but its tables were read before it was created.
    """
    times = (
        card.tables[name].newest_time
        for name, table in card.config.tables.items()
        if table.served and table.time
    )
    created_time = int(card.created.timestamp())
    return max((created_time if time is None else time for time in times), default=None)


def _has_event_until(rows: pa.RecordBatch, timestamp: int) -> bool:
    if TIME_COLUMN not in rows.schema.names:
        return False
    times = rows[TIME_COLUMN].to_numpy()
    return bool(((times <= timestamp) & (times != TimeFeature.missing_value)).any())
