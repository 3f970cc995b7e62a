"""Score the same rows with one or two models, for `evaluate`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.common.concurrency import prefetch_map
from pipeline.common.errors import ConfigError, quote_value
from pipeline.common.logging import get_logger
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import PROBABILITY_OUTPUT, get_head_output_name, list_label_outputs
from pipeline.config.user_config import UserConfig
from pipeline.datasets.counters.values import join_counter_tables
from pipeline.datasets.feature_table import (
    FeatureTable,
    fill_missing_times,
    join_logged_rows,
    take_rows,
)
from pipeline.evaluation.scored_rows import get_score_column_name, get_slice_column_name
from pipeline.export.model_version import ModelVersion
from pipeline.export.serving_counters import read_counter_tables
from pipeline.io.batch_parser import list_columns_to_read, parse_batch_with_error_mask
from pipeline.io.batches import drop_features, list_source_columns, set_column
from pipeline.io.readers.bad_rows import BadRowTracker
from pipeline.io.readers.sources import Source, read_sources
from pipeline.io.source_columns import to_text_column
from pipeline.jobs.predict import (
    BatchPredictor,
    build_input_spec,
    find_present_columns,
    load_predictor,
)
from pipeline.registry.state import read_feature_tables

logger = get_logger(__name__)

type _ParsedRows = list[pa.RecordBatch]  # the same rows, as each model parses them


class _TableColumn(NamedTuple):
    """A column of a side table that belongs to the model at `model_index`."""

    model_index: int
    table: FeatureTable
    column: str


@dataclass(frozen=True)
class ScoringPlan:
    """Which models score the rows, and which columns accompany the scores.

    Attributes:
        predictors: The evaluated model, and then the one to compare it with, if any.
        output_names: For each model, its name for each output of the evaluated model that it has.
        spec: The evaluated model's spec, without the weight, time and labels that the rows lack.
        is_labelled: Whether the rows have the main label.
        file_slice_columns: The columns to slice by that the files have.
        table_slice_columns: The other columns to slice by, which come from side tables.
    """

    predictors: list[BatchPredictor]
    output_names: list[dict[str, str]]
    spec: ModelSpec
    is_labelled: bool
    file_slice_columns: list[str]
    table_slice_columns: dict[str, _TableColumn]


def plan_scoring(
    versions: Sequence[ModelVersion],
    config: UserConfig,
    sources: Sequence[Source],
    slice_columns: Sequence[str],
) -> ScoringPlan:
    """Load `versions`, the first of which is evaluated, and match them to the rows of `sources`."""
    output_names = [_match_outputs(version, versions[0]) for version in versions]
    predictors = [
        load_predictor(version, config, sources, can_skip_rows=True) for version in versions
    ]
    input_spec = build_input_spec(versions[0], config)
    present_columns = find_present_columns(
        sources, input_spec, input_spec.data.max_bad_rows, slice_columns
    )
    is_labelled = input_spec.label in present_columns
    if not is_labelled and (len(versions) > 1 or slice_columns):
        raise ConfigError(
            f"--against and --by need rows with the label {quote_value(input_spec.label)}",
            column=input_spec.label,
        )
    if is_labelled:
        for predictor in predictors:
            _warn_if_event_time_is_absent(predictor)
    return ScoringPlan(
        predictors=predictors,
        output_names=output_names,
        spec=_drop_absent_columns(predictors[0].spec, present_columns),
        is_labelled=is_labelled,
        file_slice_columns=[name for name in slice_columns if name in present_columns],
        table_slice_columns={
            name: _find_table_column(name, predictors)
            for name in slice_columns
            if name not in present_columns
        },
    )


def score_sources(
    plan: ScoringPlan, sources: Sequence[Source], add_features: Callable[[pa.RecordBatch], None]
) -> Iterator[pa.RecordBatch]:
    """Yield batches of labels, scores and slice values. `add_features` gets the joined rows."""

    def score_rows(rows: _ParsedRows) -> tuple[_ParsedRows, dict[str, np.ndarray]]:
        scores = {}
        for index, predictor in enumerate(plan.predictors):
            outputs = predictor.predict_batch(rows[index])
            for name, output_name in plan.output_names[index].items():
                scores[get_score_column_name(index, name)] = outputs[output_name]
        return rows, scores

    evaluated = plan.predictors[0]
    served_names = [name for name, table in plan.spec.tables.items() if table.served]
    served_tables = read_feature_tables(evaluated.version, served_names).values()
    tables = [*served_tables, *evaluated.joined_tables]
    counters = read_counter_tables(evaluated.version.path, evaluated.version.card.config).values()
    for rows, scores in prefetch_map(score_rows, _read_rows(plan, sources)):
        joined_rows = join_logged_rows(rows[0], tables)
        names = set(joined_rows.schema.names)
        add_features(
            join_counter_tables(
                joined_rows, (table for table in counters if names >= {*table.keys})
            )
        )
        labels = drop_features(rows[0])
        columns = dict(zip(labels.schema.names, labels.columns, strict=True)) | scores
        for name in map(get_slice_column_name, plan.file_slice_columns):
            columns[name] = rows[0][name]
        for name, (index, table, column) in plan.table_slice_columns.items():
            row_indices = table.find_batch_row_indices(fill_missing_times(rows[index]))
            columns[get_slice_column_name(name)] = take_rows(table.text[column], row_indices)
        yield pa.record_batch(columns)


def _read_rows(plan: ScoringPlan, sources: Sequence[Source]) -> Iterator[_ParsedRows]:
    """Yield the rows of `sources` parsed for each model. Skip a row if either rejects it."""
    spec = plan.spec
    other_specs = [predictor.spec for predictor in plan.predictors[1:]]
    # What to parse for each model: its features, the spec of the labels, and its event time.
    targets = [(spec.columns, spec if plan.is_labelled else None, plan.predictors[0].event_time)]
    targets += [(other.spec.columns, None, other.event_time) for other in plan.predictors[1:]]

    required, optional = list[str](), list[str]()
    for features, label_spec, event_time in targets:
        required_columns, optional_columns = list_columns_to_read(features, label_spec, event_time)
        required += required_columns
        optional += optional_columns
    required = list(dict.fromkeys([*required, *plan.file_slice_columns]))
    optional = [name for name in dict.fromkeys(optional) if name not in required]
    settings = spec.data
    for other in other_specs:
        settings = settings.add_as_written(other.data.as_written)

    trackers = [BadRowTracker(settings.max_bad_rows) for _ in targets]
    for text in read_sources(sources, settings, trackers[0], required, optional, spec.label):
        rows, is_valid = [], np.ones(len(text), bool)
        for (features, label_spec, event_time), tracker in zip(targets, trackers, strict=True):
            batch, is_invalid = parse_batch_with_error_mask(
                text, features, tracker, label_spec, event_time
            )
            rows.append(batch)
            is_valid &= ~is_invalid
        for name in plan.file_slice_columns:
            rows[0] = set_column(rows[0], get_slice_column_name(name), to_text_column(text[name]))
        if is_valid.any():
            yield rows if is_valid.all() else [batch.filter(is_valid) for batch in rows]
    for tracker in trackers:
        tracker.finish_reading()


def _warn_if_event_time_is_absent(predictor: BatchPredictor) -> None:
    spec = predictor.spec
    timed_names = [name for name, table in spec.tables.items() if table.time]
    if timed_names and not predictor.event_time:
        logger.warning(
            f"The rows lack the event time {quote_value(spec.time)}, so they get the newest values "
            f"of table {quote_value(timed_names[0])}. If those were computed after the events, the "
            "metrics are too high."
        )


def _drop_absent_columns(spec: ModelSpec, present_columns: list[str]) -> ModelSpec:
    """Return `spec` without the weight, event time and labels that are not in `present_columns`."""
    return spec.replace(
        weight=spec.weight if spec.weight in present_columns else None,
        time=spec.time if spec.time in present_columns else None,
        labels={
            name: label
            for name, label in spec.labels.items()
            if set(spec.get_funnel(name)) <= set(present_columns)
        },
    )


def _find_table_column(name: str, predictors: list[BatchPredictor]) -> _TableColumn:
    """Return the first stored side table that has the column `name`, or `TABLE.name`."""
    for index, predictor in enumerate(predictors):
        for table in read_feature_tables(predictor.version, predictor.spec.tables).values():
            column = name.removeprefix(f"{table.name}.")
            if column in list_source_columns(table.text):
                return _TableColumn(index, table, column)
    raise ConfigError(
        f"--by: there is no column {quote_value(name)} in the files, nor in a side table of the "
        "model's training state",
        setting="--by",
        column=name,
    )


def _match_outputs(version: ModelVersion, evaluated: ModelVersion) -> dict[str, str]:
    """Map each output of `evaluated` to the output of `version` that predicts the same quantity."""
    spec = evaluated.card.config
    available = {target: name for name, target in _describe_outputs(version.card.config).items()}
    matches = {
        name: available[target]
        for name, target in _describe_outputs(spec).items()
        if target in available
    }
    if PROBABILITY_OUTPUT not in matches:
        raise ConfigError(
            f"{version.path} does not predict {quote_value(spec.label)} = "
            f"{quote_value(spec.positive)}, so the two models cannot be compared",
            setting="--against",
            path=version.path,
        )
    return matches


def _describe_outputs(spec: ModelSpec) -> dict[str, tuple[str, str, str]]:
    """Return what each output of `spec` predicts: its name, label kind and positive class."""
    targets = {}
    for name in spec.label_names:
        label = spec.get_label(name)
        for output in (name, get_head_output_name(spec, name)):
            targets[output] = output, label.kind, str(label.positive)
    descriptions = {output: targets[output] for output in list_label_outputs(spec)}
    return descriptions | {PROBABILITY_OUTPUT: targets[spec.label]}
