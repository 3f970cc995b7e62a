"""Convert source batches to parsed batches. `batches.py` describes both layouts."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.common.concurrency import map_in_parallel
from pipeline.common.errors import DataError, quote_value
from pipeline.config.feature_specs import (
    CategoricalFeature,
    FeatureSpec,
    NumericFeature,
    TimeFeature,
)
from pipeline.config.model_spec import ModelSpec
from pipeline.config.sections import LabelSettings
from pipeline.io.batches import (
    FILE_COLUMN,
    GROUP_COLUMN,
    LABEL_COLUMN,
    LINE_COLUMN,
    TIME_COLUMN,
    WEIGHT_COLUMN,
    get_label_column_name,
    is_dictionary_column,
    set_column,
)
from pipeline.io.readers.bad_rows import BadRowTracker, build_row_error
from pipeline.io.readers.sources import Source, read_sources, select_columns
from pipeline.io.source_columns import to_text_column
from pipeline.parsing.labels import THRESHOLD_HINT, parse_auxiliary_labels, parse_labels
from pipeline.parsing.text import ITEM_TERMINATOR, to_text
from pipeline.parsing.values import (
    accepts_type,
    describe_expected_value,
    get_missing_value,
    parse_values,
)

type Features = Mapping[str, FeatureSpec]


class EventTimeColumn(NamedTuple):
    """The column to parse as `TIME_COLUMN` in rows that may have no labels."""

    name: str
    feature: TimeFeature


class _ColumnParser(NamedTuple):
    """How one column of the parsed batch is computed."""

    source_name: str  # the column of the source batch
    parse: Callable[[pa.Array], tuple[pa.Array, np.ndarray]]  # returns values and an error mask
    error_message: str  # follows the invalid value in a sentence
    # `parse` takes strings, and the other types that `parse_values` converts for this feature.
    feature: FeatureSpec | None = None
    positive_setting: str | None = None  # for a binary label, the config key of its positive class


def read_parsed_batches(
    sources: Sequence[Source],
    spec: ModelSpec,
    labelled: bool = True,
    extra_features: Features | None = None,
) -> Iterator[pa.RecordBatch]:
    """Yield parsed batches of the columns that `spec` needs; of its features if not `labelled`."""
    bad_rows = BadRowTracker(spec.data.max_bad_rows)
    features = {**spec.log_features, **(extra_features or {})}
    label_spec = spec if labelled else None
    required, optional = list_columns_to_read(features, label_spec)
    for source_batch in read_sources(sources, spec.data, bad_rows, required, optional, spec.label):
        batch = parse_batch(source_batch, features, bad_rows, label_spec)
        if len(batch):
            yield batch
    bad_rows.finish_reading()


def parse_batch(
    source_batch: pa.RecordBatch,
    features: Features,
    bad_rows: BadRowTracker,
    spec: ModelSpec | None = None,
    event_time: EventTimeColumn | None = None,
) -> pa.RecordBatch:
    """Parse `features` from `source_batch`; with `spec`, also its labels, weight, time and group.

    Rows with an invalid value are reported to `bad_rows`, which may raise, and are dropped.
    """
    batch, error_mask = parse_batch_with_error_mask(
        source_batch, features, bad_rows, spec, event_time
    )
    return batch.filter(~error_mask) if error_mask.any() else batch


def parse_batch_with_error_mask(
    source_batch: pa.RecordBatch,
    features: Features,
    bad_rows: BadRowTracker,
    spec: ModelSpec | None,
    event_time: EventTimeColumn | None = None,
) -> tuple[pa.RecordBatch, np.ndarray]:
    """Like `parse_batch`, but return every row, and a mask `[B]` of the invalid ones."""
    parsers = _build_parsers(features, spec, event_time)
    if spec and spec.group not in source_batch.schema.names and spec.group not in features:
        parsers.pop(GROUP_COLUMN, None)
    source_names = [parser.source_name for parser in parsers.values()]
    source_batch = _add_absent_columns(
        source_batch, source_names, _list_optional_features(features)
    )

    results = map_in_parallel(
        lambda parser: _parse_column(parser, source_batch[parser.source_name]), parsers.values()
    )
    columns = {}
    failures = []
    for (name, parser), (values, error_mask) in zip(parsers.items(), results, strict=True):
        columns[name] = values if is_dictionary_column(name) else values.dictionary_decode()
        if error_mask.any():
            failures.append((parser, error_mask))
    batch = pa.record_batch(
        {**columns, FILE_COLUMN: source_batch[FILE_COLUMN], LINE_COLUMN: source_batch[LINE_COLUMN]}
    )
    bad_rows.parsed_row_count += len(batch)
    if not failures:
        return batch, np.zeros(len(batch), bool)

    def build_first_error(row_index: int) -> DataError:
        parser = next(parser for parser, error_mask in failures if error_mask[row_index])
        return _build_value_error(source_batch, row_index, parser)

    row_error_mask = np.logical_or.reduce([error_mask for _, error_mask in failures])
    row_indices = np.flatnonzero(row_error_mask).tolist()
    bad_rows.record_errors(len(row_indices), map(build_first_error, row_indices))
    return batch, row_error_mask


def list_columns_to_read(
    features: Features, spec: ModelSpec | None = None, event_time: EventTimeColumn | None = None
) -> tuple[list[str], list[str]]:
    """Return the required and the optional source columns of `parse_batch` for these arguments."""
    parsers = _build_parsers(features, spec, event_time)
    optional_names = []
    for name in (GROUP_COLUMN, *_list_optional_features(features)):
        if name in parsers:
            optional_names.append(parsers.pop(name).source_name)
    return [parser.source_name for parser in parsers.values()], optional_names


def fill_missing_column(batch: pa.RecordBatch, name: str, feature: FeatureSpec) -> pa.RecordBatch:
    """Return the parsed `batch` with the missing value of `feature` in every row of `name`."""
    codes = np.zeros(len(batch), np.int32)
    column = pa.DictionaryArray.from_arrays(codes, get_missing_value(feature))
    return set_column(batch, name, column)


def _list_optional_features(features: Features) -> list[str]:
    return [name for name, feature in features.items() if feature.optional]


def _add_absent_columns(
    source_batch: pa.RecordBatch, names: list[str], optional_names: list[str]
) -> pa.RecordBatch:
    """Return `source_batch` with all of `names`. Only those in `optional_names` may be absent."""
    for name in names:
        if name in source_batch.schema.names:
            continue
        if name not in optional_names:
            path = source_batch[FILE_COLUMN][0]
            message = f"{path}: there is no column {quote_value(name)}"
            raise DataError(message, column=name, path=path)
        source_batch = source_batch.append_column(name, select_columns(source_batch, [name])[0])
    return source_batch


def _build_parsers(
    features: Features, spec: ModelSpec | None, event_time: EventTimeColumn | None
) -> dict[str, _ColumnParser]:
    """Return the parser of each column of the parsed batch, by that column's name."""
    parsers = {name: _build_feature_parser(name, feature) for name, feature in features.items()}
    if event_time:
        parsers[TIME_COLUMN] = _build_feature_parser(*event_time)
    if spec is None:
        return parsers
    main_label = spec.get_label(spec.label)
    parsers[LABEL_COLUMN] = _ColumnParser(
        spec.label,
        lambda values: parse_labels(values, main_label),
        f"is neither {quote_value(spec.positive)} nor {quote_value(spec.negative)}. "
        "The label must be binary; fix the value",
        positive_setting="positive",
    )
    for name in spec.label_names[1:]:
        parser = _build_auxiliary_label_parser(name, spec.labels[name])
        parsers[get_label_column_name(name)] = parser
    if spec.weight:
        error_message = "is not a valid weight, which is a finite, non-negative number"
        parsers[WEIGHT_COLUMN] = _ColumnParser(
            spec.weight, _parse_weights, error_message, NumericFeature()
        )
    if spec.time:
        time_feature = TimeFeature(date_format=spec.time_format)
        parsers[TIME_COLUMN] = _build_feature_parser(spec.time, time_feature)
    if spec.group:
        group_feature = CategoricalFeature(whole_numbers=True)
        parsers[GROUP_COLUMN] = _build_feature_parser(spec.group, group_feature)
    return parsers


def _build_feature_parser(name: str, feature: FeatureSpec) -> _ColumnParser:
    key = "date_format" if feature.kind == "time" else "kind"
    error_message = (
        f"is not {describe_expected_value(feature)}. "
        f"Fix the value, or the column's {key} in the config"
    )
    return _ColumnParser(name, lambda values: parse_values(values, feature), error_message, feature)


def _build_auxiliary_label_parser(name: str, label: LabelSettings) -> _ColumnParser:
    if label.kind == "amount":
        expected = "a non-negative number"
    else:
        expected = f"{quote_value(label.positive)}, {quote_value(label.negative)}"
    return _ColumnParser(
        name,
        lambda values: parse_auxiliary_labels(values, label),
        f"is not {expected} or missing",
        positive_setting=f"labels.{name}.positive" if label.kind == "binary" else None,
    )


def _parse_weights(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return `values` as floats, and a mask of the invalid, missing or negative."""
    weights, _ = parse_values(values, NumericFeature())
    return weights, ~(weights.to_numpy() >= 0)


def _parse_column(
    parser: _ColumnParser, column: pa.DictionaryArray
) -> tuple[pa.DictionaryArray, np.ndarray]:
    """Return the parsed `column` and its error mask `[B]`, parsing each distinct value once.

    If `column` has nulls, they become the last entry of the dictionary.
    """
    if not (parser.feature and accepts_type(parser.feature, column.type.value_type)):
        column = to_text_column(column)
    distinct_values = column.dictionary
    codes = column.indices
    if codes.null_count:
        codes = codes.fill_null(len(distinct_values))
        distinct_values = pa.concat_arrays([distinct_values, pa.nulls(1, distinct_values.type)])
    parsed_values, is_invalid = parser.parse(distinct_values)
    error_mask = is_invalid[codes.to_numpy()] if is_invalid.any() else np.zeros(len(column), bool)
    return pa.DictionaryArray.from_arrays(codes, parsed_values, safe=False), error_mask


def _build_value_error(
    source_batch: pa.RecordBatch, row_index: int, parser: _ColumnParser
) -> DataError:
    """Return the error for the value that `parser` rejected at `row_index` of `source_batch`."""
    value = to_text(source_batch[parser.source_name].slice(row_index, 1))[0].as_py()
    # Skipping such rows would drop the strongest positives, so the error names a setting instead.
    if parser.positive_setting and re.fullmatch(r"[1-9]\d*(\.0+)?", value or ""):
        message = f"{quote_value(value)} {parser.error_message}. {THRESHOLD_HINT}."
        return build_row_error(
            source_batch, row_index, parser.source_name, message, parser.positive_setting
        )
    if value and value.endswith(ITEM_TERMINATOR):
        value = value.split(ITEM_TERMINATOR)[:-1]
    description = "a missing value" if value is None else quote_value(value)
    message = f"{description} {parser.error_message}."
    return build_row_error(source_batch, row_index, parser.source_name, message)
