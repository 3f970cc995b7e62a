"""Stream sources through a prediction function into CSV or Parquet, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from pipeline.common.concurrency import prefetch_map
from pipeline.common.errors import ConfigError, quote_value
from pipeline.common.filesystem import require_local_path
from pipeline.common.temp_directories import create_temp_directory
from pipeline.config.outputs import Scores
from pipeline.config.serving_schema import ServingSchema
from pipeline.io.batch_parser import EventTimeColumn, list_columns_to_read, parse_batch
from pipeline.io.passthrough import choose_output_type, convert_passthrough_column
from pipeline.io.readers.bad_rows import BadRowTracker
from pipeline.io.readers.files import InputFile
from pipeline.io.readers.sources import Source, expand_sources, read_sources
from pipeline.io.spool import Spool

# Maps a parsed batch to the model's outputs. It may run a local export, or call a server.
PredictFunction = Callable[[pa.RecordBatch], Scores]

_FORMULA_PATTERN = r"^\s*[-=+@]|^[\t\r]"
_NUMBER_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def iter_predictions(
    predict: PredictFunction,
    schema: ServingSchema,
    sources: Sequence[Source],
    passthrough_names: Sequence[str] = (),
    event_time: EventTimeColumn | None = None,
) -> Iterator[pa.RecordBatch]:
    """Yield batches with the columns `passthrough_names` as read, and the outputs of `predict`.

    A bad row raises `DataError`, because the output must have one row for each input row.
    """
    bad_rows = BadRowTracker(max_fraction=None)

    def predict_batch(source_batch: pa.RecordBatch) -> pa.RecordBatch:
        outputs = predict(
            parse_batch(source_batch, schema.columns, bad_rows, event_time=event_time)
        )
        passthrough = {name: source_batch[name] for name in passthrough_names}
        return pa.record_batch(passthrough | outputs, metadata=source_batch.schema.metadata)

    required, optional = list_columns_to_read(schema.columns, event_time=event_time)
    required = list(dict.fromkeys([*required, *passthrough_names]))
    optional = [name for name in optional if name not in required]
    source_batches = read_sources(sources, schema.data, bad_rows, required, optional, schema.label)
    return prefetch_map(predict_batch, source_batches)


def validate_output_path(sources: Sequence[Source], output_path: Path) -> None:
    """Raise unless `output_path` is a local .csv or .parquet file that is not among `sources`."""
    require_local_path(output_path)
    if output_path.suffix.lower() not in (".csv", ".parquet") or output_path.is_dir():
        raise ConfigError(
            f"{output_path}: --out must be a file whose name ends in .csv or .parquet",
            setting="--out",
            path=output_path,
        )
    local_files = [
        source
        for source in expand_sources(sources)
        if isinstance(source, InputFile) and source.is_local
    ]
    if output_path.exists() and any(output_path.samefile(file.path) for file in local_files):
        raise ConfigError(
            f"{output_path} is one of the input files; set --out to another path",
            setting="--out",
            path=output_path,
        )


def write_predictions(
    predict: PredictFunction,
    schema: ServingSchema,
    sources: Sequence[Source],
    output_path: Path,
    passthrough_names: Sequence[str] = (),
    event_time: EventTimeColumn | None = None,
) -> int:
    """Write `iter_predictions` to `output_path` atomically, and return the row count."""
    validate_output_path(sources, output_path)
    if conflicts := set(passthrough_names) & set(schema.outputs):
        name = min(conflicts)
        raise ConfigError(
            f"--keep cannot copy the column {quote_value(name)}: a model output has that name",
            setting="--keep",
            column=name,
        )
    passthrough_names = list(dict.fromkeys(passthrough_names))
    write_file = _write_csv if output_path.suffix.lower() == ".csv" else _write_parquet
    with create_temp_directory(output_path.parent, "--out") as temp_directory:
        temp_path = temp_directory / "predictions"
        batches = iter_predictions(predict, schema, sources, passthrough_names, event_time)
        row_count = write_file(batches, temp_path, schema, passthrough_names)
        temp_path.replace(output_path)
    return row_count


def _write_csv(
    batches: Iterable[pa.RecordBatch],
    path: Path,
    schema: ServingSchema,
    passthrough_names: list[str],
) -> int:
    """Write `batches` to `path` with spreadsheet formulas escaped, and return the row count."""
    file_schema = _build_file_schema(schema, dict.fromkeys(passthrough_names, pa.string()))
    header = _escape_formulas(pa.array(file_schema.names)).to_pylist()
    file_schema = pa.schema(zip(header, file_schema.types, strict=True))
    row_count = 0
    with pa.csv.CSVWriter(str(path), file_schema) as writer:
        for batch in batches:
            passthrough = [
                _escape_formulas(
                    convert_passthrough_column(batch[name], schema.columns.get(name), pa.string())
                )
                for name in passthrough_names
            ]
            columns = [*passthrough, *batch.select(schema.outputs)]
            writer.write(pa.record_batch(columns, file_schema))
            row_count += len(batch)
    return row_count


def _write_parquet(
    batches: Iterable[pa.RecordBatch],
    path: Path,
    schema: ServingSchema,
    passthrough_names: list[str],
) -> int:
    """Write `batches` to `path`, and return the row count.

    The type of a pass-through column depends on all its values, so the batches are spooled first.
    """
    spool = Spool.from_batches(path.with_suffix(".spool"), batches)
    features = {name: schema.columns.get(name) for name in passthrough_names}
    data_types = {name: choose_output_type(spool, name, features[name]) for name in features}
    file_schema = _build_file_schema(schema, data_types)
    with pa.parquet.ParquetWriter(str(path), file_schema) as writer:
        for batch in spool.drain_batches():
            passthrough = [
                convert_passthrough_column(batch[name], features[name], data_type)
                for name, data_type in data_types.items()
            ]
            writer.write(
                pa.record_batch([*passthrough, *batch.select(schema.outputs)], file_schema)
            )
    return spool.row_count


def _build_file_schema(
    schema: ServingSchema, passthrough_types: dict[str, pa.DataType]
) -> pa.Schema:
    """Return the fields `passthrough_types`, and then float32 fields for `schema.outputs`."""
    return pa.schema(passthrough_types | dict.fromkeys(schema.outputs, pa.float32()))


def _escape_formulas(values: pa.Array) -> pa.Array:
    """Prefix an apostrophe to the `values` that a spreadsheet would evaluate (CSV injection)."""
    is_formula = pc.and_not(
        pc.match_substring_regex(values, _FORMULA_PATTERN),
        pc.match_substring_regex(values, _NUMBER_PATTERN),
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", values, ""), values)
