"""Split a log into training rows, validation rows and the gate's holdout set."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.common.cluster import Cluster
from pipeline.common.errors import DataError, quote_value
from pipeline.common.temp_directories import require_disk_space
from pipeline.config.limits import VALID_FRACTION
from pipeline.config.model_card import RowCounts
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.baseline import BaselineState
from pipeline.datasets.calibration_data import CalibrationData, build_calibration_data
from pipeline.datasets.counters.counting import count_rows
from pipeline.datasets.counters.resolution import choose_counters
from pipeline.datasets.counters.state import Counters
from pipeline.datasets.counters.values import join_counter_tables
from pipeline.datasets.examples import parse_log, read_evaluation_examples
from pipeline.datasets.feature_table import FeatureTable
from pipeline.datasets.groups import add_group_columns, shard_by_group
from pipeline.datasets.holdout import (
    HOLDOUT_FRACTION,
    HoldoutSampler,
    TrainValidationSplit,
    count_classes,
)
from pipeline.datasets.holdout_labels import collect_holdout_labels
from pipeline.datasets.hourly_statistics import HourlyStatistics
from pipeline.datasets.label_delay import compute_watermark, mask_immature_labels
from pipeline.datasets.lineage.record import DataLineage
from pipeline.datasets.lineage.recording import record_rows
from pipeline.datasets.period import Period, select_period
from pipeline.datasets.row_selection import SelectedRows, drop_trained_examples, select_rows
from pipeline.datasets.schema import DatasetSchema
from pipeline.datasets.sources import InputSources, RawLog
from pipeline.datasets.training_rows import TrainingRows
from pipeline.io.batches import SPLIT_HASH_COLUMN, get_new_row_mask
from pipeline.io.disk_usage import estimate_example_bytes_per_row
from pipeline.io.readers.sources import Source
from pipeline.io.spool import (
    MAX_SAMPLE_BYTES,
    SAMPLE_ROWS,
    MaskedBatch,
    Spool,
    as_batches,
    sample_batches,
    sample_masked_batches,
    select_all_rows,
)

# Samples are encoded again for calibration and the report, which is slow if rows have long lists.
_SMALL_SAMPLE_BYTES = 48 << 20
_MAX_CALIBRATION_ROWS = 50_000
# Below this fraction of distinct rows, equal rows are not one event, and none can be memorized.
_MIN_DISTINCT_FRACTION = 0.5

Batches = Iterable[pa.RecordBatch]


@dataclass(frozen=True)
class DatasetSplits:
    """The examples of a run, by purpose. Each collection of batches can be iterated many times.

    Attributes:
        spec: The schema of the examples.
        train: This worker's shard of the training rows.
        train_row_count: The number of training rows over all workers.
        train_sample: A sample of the new ones, or for a single pass of the run's `Period`. It is
            the same on every worker.
        is_single_pass: Whether this is a warm start whose new rows cannot choose an epoch count.
        valid: The validation rows. A single pass has none, unless `--valid` gives them.
        valid_sample: The validation rows that early stopping uses.
        is_valid_held_out: Whether `valid` was held out of the log, and not given by `--valid`.
        test: The rows of `--test`.
        calibration: The rows and rates to calibrate to.
        current_holdout: Rows for the gate that neither this run nor the baseline trains on.
        holdout_labels: The current labels of the rows of the reference holdout that were reread.
        class_counts: The numbers of negative and positive rows in the run's `Period`.
        hourly_statistics: The traffic and positives of the hours that this run adds to or changes.
        has_distinct_rows: Whether most rows differ from all others.
        row_counts: The numbers of new, changed and skipped rows in the log.
        lineage: The rows that this run and, in a warm start, the earlier ones have used.
        watermark: The time up to which labels have arrived, if a label has a delay.
        feature_tables: The side tables, whose features the examples already include.
        counters: The counters, whose features they include too.
    """

    spec: ModelSpec
    train: TrainingRows
    train_row_count: int
    train_sample: list[pa.RecordBatch]
    is_single_pass: bool
    valid: Batches
    valid_sample: Batches
    is_valid_held_out: bool
    test: Spool | None
    calibration: CalibrationData
    current_holdout: pa.RecordBatch
    holdout_labels: pa.Table | None
    class_counts: np.ndarray
    hourly_statistics: HourlyStatistics
    has_distinct_rows: bool
    row_counts: RowCounts
    lineage: DataLineage
    watermark: int | None
    feature_tables: list[FeatureTable]
    counters: Counters

    def iter_split_hashes(self) -> Iterator[np.ndarray]:
        """Yield the split hashes of all rows that the exported model is trained on."""
        train = self.train.iter_training_batches([SPLIT_HASH_COLUMN])
        for batch in chain(train, self.valid if self.is_valid_held_out else ()):
            yield batch[SPLIT_HASH_COLUMN].to_numpy()


class _Partition(NamedTuple):
    train: TrainValidationSplit
    valid: Batches
    valid_sample: Batches
    holdout: pa.RecordBatch
    is_valid_held_out: bool


def split_dataset(
    log: RawLog,
    schema: DatasetSchema,
    inputs: InputSources,
    baseline: BaselineState,
    temp_directory: Path,
    cluster: Cluster,
    force: bool = False,
) -> DatasetSplits:
    """Parse `log`, select its usable rows (see `select_rows` for `force`), and partition them.

    Raises:
        NoNewDataError: This is a warm start, and no row or label of `log` is new to `baseline`.
    """
    spec = schema.spec
    if legacy := baseline.lineage.legacy:
        legacy = legacy.with_retired_features(spec, schema.log_columns)
        baseline = replace(baseline, lineage=replace(baseline.lineage, legacy=legacy))
    rows = parse_log(
        log, schema, temp_directory / "train", legacy.retired_features if legacy else None
    )
    rows = shard_by_group(rows, spec, temp_directory / "grouped", cluster)
    selected = select_rows(rows, spec, baseline, temp_directory, cluster, force)
    period = select_period(selected, spec, baseline, cluster)
    if not period.is_small:
        min_count = 1 if inputs.valid or baseline.is_warm_start else 2
        _require_both_classes(period.class_counts, spec, "the training data", min_count)

    def read_evaluation_split(sources: Sequence[Source], flag: str) -> Spool:
        examples = read_evaluation_examples(
            sources, schema, temp_directory / flag, requires_position=flag == "valid"
        )
        _mask_evaluation_labels(examples, spec, selected.watermark)
        _require_both_classes(count_classes(examples), spec, f"--{flag}")
        return examples

    valid = read_evaluation_split(inputs.valid, "valid") if inputs.valid else None
    if valid and baseline.is_warm_start:
        drop_trained_examples(valid, spec, baseline, temp_directory / "valid-matches")
        valid = valid if count_classes(valid).all() else None
    # Reread rows are never split, but they are sampled together with the new ones.
    for spool in rows, selected.reread_rows:
        add_group_columns(spool, spec, temp_directory, cluster)
    if valid:
        add_group_columns(valid, spec, temp_directory, Cluster())
    if spec.counters is None and not baseline.is_warm_start:
        end_time = selected.hourly_statistics.find_end_time()
        spec = choose_counters(rows, spec, end_time, cluster)
    partition = _partition_rows(selected, period, valid, spec, baseline, cluster)
    counters = Counters()
    if spec.counters:
        counters = count_rows(
            partition.train,
            selected.reread_rows,
            spec,
            baseline.counters,
            temp_directory / "counters",
            cluster,
        )
        _join_counters(valid, counters)
        # The same rows again, now with the counters' features.
        partition = _partition_rows(selected, period, valid, spec, baseline, cluster)
    train = TrainingRows(partition.train, selected.reread_rows, spec.label_names)
    is_single_pass = not (period.can_validate and partition.valid)
    train_row_count = int(cluster.all_reduce_sum(train.count_classes()).sum())

    small_sample_size = _get_sample_budget(period, cluster, _SMALL_SAMPLE_BYTES)
    has_distinct_rows = selected.distinct_fraction >= _MIN_DISTINCT_FRACTION
    calibration = build_calibration_data(
        selected,
        period,
        spec,
        baseline,
        holdout=partition.holdout if has_distinct_rows and not valid else None,
        sample_fraction=min(small_sample_size, _MAX_CALIBRATION_ROWS) / period.class_counts.sum(),
        cluster=cluster,
    )
    if not baseline.is_warm_start:
        _require_auxiliary_positives(calibration, spec)

    train_sample = _sample_training_rows(train, period, is_single_pass, spec, cluster)
    bytes_per_example = estimate_example_bytes_per_row(train_sample[0], spec)
    require_disk_space(temp_directory, rows.row_count * bytes_per_example)

    lineage = record_rows(
        selected.matches,
        baseline.lineage if baseline.is_warm_start else None,
        train.new_rows.iter_excluded_masks(),
        selected.end_time,
        spec.label_names,
        temp_directory / "lineage",
        cluster,
    )
    test = read_evaluation_split(inputs.test, "test") if inputs.test else None
    _join_counters(test, counters)
    return DatasetSplits(
        spec=spec,
        train=train,
        train_row_count=train_row_count,
        train_sample=train_sample,
        is_single_pass=is_single_pass,
        valid=partition.valid,
        valid_sample=partition.valid_sample,
        is_valid_held_out=partition.is_valid_held_out,
        test=test,
        calibration=calibration,
        current_holdout=partition.holdout.filter(get_new_row_mask(partition.holdout)),
        holdout_labels=collect_holdout_labels(
            selected.reread_rows, baseline.reference_holdout, cluster
        ),
        class_counts=period.class_counts,
        hourly_statistics=period.total_statistics,
        has_distinct_rows=has_distinct_rows,
        row_counts=selected.row_counts,
        lineage=lineage,
        watermark=selected.watermark,
        feature_tables=schema.feature_tables,
        counters=counters,
    )


def _join_counters(examples: Spool | None, counters: Counters) -> None:
    """Give the rows of `--valid` or `--test`, in place, the counters that an export would."""
    if examples and counters.tables:
        examples.rewrite_batches(partial(join_counter_tables, tables=counters.tables.values()))


def _partition_rows(
    selected: SelectedRows,
    period: Period,
    valid: Spool | None,
    spec: ModelSpec,
    baseline: BaselineState,
    cluster: Cluster,
) -> _Partition:
    """Partition the new rows. If they are few or late, a warm start holds none of them out."""
    rows = selected.rows
    new_counts = period.class_counts if period.can_validate else np.zeros(2, int)
    holdout_sampler = HoldoutSampler.from_rows(rows, new_counts, HOLDOUT_FRACTION, cluster)
    if valid:
        partition = _use_validation_files(rows, valid, holdout_sampler, spec, baseline, cluster)
    else:
        partition = _hold_out_validation_rows(selected, holdout_sampler, spec, cluster)
    valid_counts = count_classes(partition.valid)
    train_counts = cluster.all_reduce_sum(partition.train.class_counts)
    if not baseline.is_warm_start:
        description = f"the newest rows by {quote_value(spec.time)}" if spec.time else "the sample"
        _require_both_classes(valid_counts, spec, f"{description}, held out for validation,")
        _require_both_classes(train_counts, spec, "the older rows")
    elif not (valid or (period.can_validate and valid_counts.all() and train_counts.all())):
        train = TrainValidationSplit.from_rows(rows, holdout_sampler.is_sampled, 0, 0, cluster)
        return _Partition(train, [], [], partition.holdout, is_valid_held_out=False)
    return partition


def _sample_training_rows(
    train: TrainingRows, period: Period, is_single_pass: bool, spec: ModelSpec, cluster: Cluster
) -> list[pa.RecordBatch]:
    """Return `DatasetSplits.train_sample`."""
    rows: Iterable[MaskedBatch] = select_all_rows(period)
    row_count = int(period.class_counts.sum())
    if not is_single_pass:
        rows = train.new_rows.iter_masked_batches()
        row_count = int(cluster.all_reduce_sum(train.new_rows.class_counts).sum())
    small_size = _get_sample_budget(period, cluster, _SMALL_SAMPLE_BYTES)
    size = min(_get_sample_budget(period, cluster), max(small_size, row_count // 10))
    sample = sample_masked_batches(rows, size / row_count, spec.training.seed)
    return as_batches(cluster.all_gather_table(sample))


def _get_sample_budget(period: Period, cluster: Cluster, max_bytes: int = MAX_SAMPLE_BYTES) -> int:
    """Return `SAMPLE_ROWS`, or fewer if that many rows of `period` would exceed `max_bytes`."""
    budgets = (spool.get_max_rows_in_budget(SAMPLE_ROWS, max_bytes) for spool in period.spools)
    return cluster.all_reduce_min(min(budgets))


def _hold_out_validation_rows(
    selected: SelectedRows, holdout_sampler: HoldoutSampler, spec: ModelSpec, cluster: Cluster
) -> _Partition:
    """Take both the validation rows and the gate's holdout set out of the log."""
    train = TrainValidationSplit.from_rows(
        selected.rows,
        holdout_sampler.is_sampled,
        VALID_FRACTION,
        spec.training.seed,
        cluster,
        _list_maturity_cutoffs(spec, selected.watermark),
    )
    valid = as_batches(cluster.all_gather_table(train.collect_validation_rows()))
    holdout = holdout_sampler.build_holdout(spec.negative_keep_rate)
    return _Partition(train, valid, valid, holdout, is_valid_held_out=True)


def _use_validation_files(
    rows: Spool,
    valid: Spool,
    holdout_sampler: HoldoutSampler,
    spec: ModelSpec,
    baseline: BaselineState,
    cluster: Cluster,
) -> _Partition:
    """Train on the log `rows`, and take the gate's holdout set from the `--valid` rows `valid`."""
    seed = spec.training.seed
    fraction = valid.get_max_rows_in_budget(2 * SAMPLE_ROWS) / valid.row_count
    valid_sample = as_batches(sample_batches(valid, fraction, seed)) if fraction < 1 else valid
    # Every worker has all of `valid`, so sampling it needs no communication.
    valid_sampler = HoldoutSampler.from_rows(valid, count_classes(valid), 1, Cluster())
    holdout = valid_sampler.build_holdout(spec.negative_keep_rate)

    # Yesterday's --valid is often part of today's log, and the gate still needs some of it unseen.
    reference = baseline.reference_holdout
    reference_hashes = (
        reference[SPLIT_HASH_COLUMN].to_numpy() if reference else np.empty(0, np.uint64)
    )

    def is_in_reference_holdout(batch: pa.RecordBatch) -> np.ndarray:
        split_hashes = batch[SPLIT_HASH_COLUMN].to_numpy()
        return holdout_sampler.is_sampled(batch) & np.isin(split_hashes, reference_hashes)

    train = TrainValidationSplit.from_rows(rows, is_in_reference_holdout, 0, seed, cluster)
    return _Partition(train, valid, valid_sample, holdout, is_valid_held_out=False)


def _list_maturity_cutoffs(spec: ModelSpec, watermark: int | None) -> list[int]:
    """Return, in ascending order, the event times after which an auxiliary label is unknown."""
    if not watermark:
        return []
    delays = {spec.get_delay_seconds(name) for name in spec.label_names}
    main_delay = spec.get_delay_seconds(spec.label)
    return sorted(watermark - delay for delay in delays if delay > main_delay)


def _mask_evaluation_labels(examples: Spool, spec: ModelSpec, log_watermark: int | None) -> None:
    """Mask the immature labels of `examples`, which may end later than the training log."""
    if spec.labels:
        watermark = log_watermark and max(log_watermark, compute_watermark(examples, Cluster()))
        examples.rewrite_batches(partial(mask_immature_labels, spec=spec, watermark=watermark))


def _require_both_classes(
    class_counts: np.ndarray, spec: ModelSpec, description: str, min_count: int = 1
) -> None:
    """Raise `DataError` unless the rows that `description` names have `min_count` of each class."""
    for count, value in zip(class_counts, (spec.negative, spec.positive), strict=True):
        if count < min_count:
            rows = "rows of weight above 0" if spec.weight else "rows"
            raise DataError(
                f"in {description} the label {quote_value(spec.label)} is {quote_value(value)} in "
                f"{count} {rows}. Training and validation each need both classes: add rows, or "
                "choose the validation rows with --valid.",
                column=spec.label,
            )


def _require_auxiliary_positives(calibration: CalibrationData, spec: ModelSpec) -> None:
    """Raise `DataError` if an auxiliary label has no mature value above 0 to learn from."""
    for name in spec.label_names[1:]:
        if name not in calibration.auxiliary_rates:
            condition = (
                " whose attribution window has elapsed" if spec.get_delay_seconds(name) else ""
            )
            raise DataError(
                f"the label {quote_value(name)} has no value above 0{condition}; add more rows",
                column=name,
            )
