"""Choose how to parse the dates of files to score, which need not be written as the log's were."""

from collections.abc import Sequence

import pyarrow as pa

from pipeline.config.feature_specs import TimeFeature
from pipeline.config.model_spec import ModelSpec
from pipeline.config.user_config import UserConfig
from pipeline.export.feature_space_file import read_feature_statistics
from pipeline.export.model_version import ModelVersion
from pipeline.io.readers.bad_rows import BadRowTracker
from pipeline.io.readers.sources import Source, read_sources
from pipeline.io.source_columns import to_text_column
from pipeline.parsing.timestamps import MIN_CALENDAR_SECONDS
from pipeline.schema_inference.column_statistics import ColumnStatistics
from pipeline.schema_inference.format_inference import adapt_date_format

_MAX_SAMPLE_ROWS = 20_000


def resolve_date_formats(
    spec: ModelSpec,
    version: ModelVersion,
    config: UserConfig,
    sources: Sequence[Source],
    max_bad_rows: float | None = None,
) -> ModelSpec:
    """Return `spec`, the inputs of `version`, with the formats of the dates in `sources`.

    A format in `config` replaces the stored one. The first rows can overrule either, in a column
    that held calendar dates in training: in one of elapsed seconds, 45352 is not a date.
    `max_bad_rows` is the `max_fraction` of a `BadRowTracker`.
    """
    features = {
        name: feature for name, feature in spec.columns.items() if isinstance(feature, TimeFeature)
    }
    formats = {name: feature.date_format for name, feature in features.items()}
    if spec.time:
        formats[spec.time] = config.time_format or spec.time_format
    for name in formats.keys() & config.columns.keys():
        formats[name] = config.columns[name].date_format or formats[name]

    if names := _list_calendar_columns(version, list(formats)):
        bad_rows = BadRowTracker(max_bad_rows)
        required = [name for name, feature in spec.log_features.items() if not feature.optional]
        batch = next(read_sources(sources, spec.data, bad_rows, required, names, spec.label))
        for name in (name for name in names if name in batch.schema.names):
            values = to_text_column(batch[name])[:_MAX_SAMPLE_ROWS]
            statistics = ColumnStatistics(name, pa.chunked_array([values]))
            setting = f"columns.{name}.date_format" if name in features else "time_format"
            formats[name] = adapt_date_format(statistics, formats[name], setting)

    features = {name: features[name].replace(date_format=formats[name]) for name in features}
    return spec.replace(columns=spec.columns | features, time_format=formats.get(spec.time or ""))


def _list_calendar_columns(version: ModelVersion, names: list[str]) -> list[str]:
    """Return those of the time columns `names` whose values in training were calendar dates."""
    if not names:
        return []
    # A time feature's statistics are its earliest value, then boundaries relative to that.
    statistics = read_feature_statistics(version.path)
    latest_times = {version.card.config.time: version.card.newest_time or 0} | {
        name: statistics[name][0] + statistics[name][1:].max(initial=0)
        for name in names
        if name in statistics
    }
    return [name for name in names if abs(latest_times[name]) >= MIN_CALENDAR_SECONDS]
