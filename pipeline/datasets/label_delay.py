"""Delayed feedback: a label is mature once its attribution window has elapsed.

Immature labels are masked, and a later warm start learns them when it reads the same rows again.
The watermark is the latest event time that a log or the baseline has, in Unix seconds.
"""

from collections.abc import Iterable
from datetime import UTC, datetime

import pyarrow as pa

from pipeline.common.checks import Check
from pipeline.common.cluster import Cluster
from pipeline.common.errors import build_rejection, quote_value
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.baseline import BaselineState
from pipeline.datasets.hourly_statistics import HOURS_PER_DAY, SECONDS_PER_HOUR, HourlyStatistics
from pipeline.datasets.labels import resolve_label_values
from pipeline.datasets.lineage.matching import Watermarks
from pipeline.io.batches import TIME_COLUMN
from pipeline.io.spool import Spool

# The longest gap that a warm start may leave in a delayed label, as a fraction of the time since
# the live version or of the delay. This allows for a night without traffic between two logs.
_MAX_GAP_FRACTION = 0.1


def compute_watermark(rows: Iterable[pa.RecordBatch], cluster: Cluster) -> int:
    """Return the latest event time of all workers' `rows`, ignoring outliers in the future.

    One timestamp far in the future would otherwise make every label appear mature.
    """
    last_hour = HourlyStatistics.from_batches(rows, 1, cluster).get_calibration_window().last
    limit = (last_hour + 2) * SECONDS_PER_HOUR
    batch_times = (batch[TIME_COLUMN].to_numpy() for batch in rows)
    shard_watermark = max(times[times < limit].max(initial=-1) for times in batch_times)
    return int(max(cluster.all_gather(shard_watermark)))


def compute_watermarks(
    rows: Spool, spec: ModelSpec, baseline: BaselineState, cluster: Cluster
) -> Watermarks:
    """Return the watermarks of all workers' `rows` and, for a warm start, of `baseline`."""
    if not any(map(spec.get_delay_seconds, spec.label_names)):
        return Watermarks()
    watermark = compute_watermark(rows, cluster)
    if not (baseline.is_warm_start and baseline.watermark):
        return Watermarks(watermark, None, watermark)
    # A watermark that wrong clocks moved far beyond the traffic must not persist.
    limit = (baseline.hourly_statistics.latest_hour + HOURS_PER_DAY) * SECONDS_PER_HOUR
    is_plausible = baseline.watermark <= limit + spec.get_delay_seconds(spec.label)
    current = max(watermark, baseline.watermark) if is_plausible else watermark
    return Watermarks(watermark, baseline.watermark, current)


def drop_immature_rows(
    rows: pa.RecordBatch, spec: ModelSpec, watermark: int | None
) -> pa.RecordBatch:
    """Return the `rows` whose main label is mature at `watermark`."""
    main_delay = spec.get_delay_seconds(spec.label)
    if watermark is None or not main_delay:
        return rows
    return rows.filter(rows[TIME_COLUMN].to_numpy() <= watermark - main_delay)


def mask_immature_labels(
    rows: pa.RecordBatch, spec: ModelSpec, watermark: int | None
) -> pa.RecordBatch:
    """Drop the `rows` whose main label is immature, and set other immature labels to NaN."""
    return resolve_label_values(drop_immature_rows(rows, spec, watermark), spec, watermark)


def require_matured_labels(
    rows: Spool, spec: ModelSpec, previous_watermark: int, watermark: int, cluster: Cluster
) -> None:
    """Reject a warm start whose `rows` start too late to include the newly matured labels."""
    if watermark <= previous_watermark:
        return
    name = max(spec.labels_in_funnel_order, key=spec.get_delay_seconds)
    delay = spec.get_delay_seconds(name)
    trained_until = previous_watermark - delay
    batch_times = (batch[TIME_COLUMN].to_numpy() for batch in rows)
    first_time = cluster.all_reduce_min(
        min(times[times > trained_until].min(initial=watermark) for times in batch_times)
    )
    gap = min(first_time, previous_watermark) - trained_until
    if gap > _MAX_GAP_FRACTION * max(watermark - previous_watermark, delay):
        raise build_rejection(
            Check.DELAYED_LABELS_MISSING,
            f"the live version was trained on {quote_value(name)} only up to "
            f"{datetime.fromtimestamp(trained_until, UTC):%Y-%m-%d %H:%M} UTC, and this log starts "
            "later, so the labels that have arrived since would be lost. Give --train the days "
            "from then on, with their current labels: rows that were trained on are skipped. "
            "--accept delayed_labels_missing continues without them.",
            column=name,
        )
