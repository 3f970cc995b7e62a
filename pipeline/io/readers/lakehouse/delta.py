"""List a Delta table's files and deletion vectors with `deltalake`, and read them with Arrow.

The library's own scan is unordered and spans all files, so workers could not divide it.
"""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from urllib.parse import parse_qsl, unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from pipeline.common.errors import DataError, TransientError, quote_value
from pipeline.config.model_card import TableSnapshot
from pipeline.io.readers.files import InputFile, SnapshotScan
from pipeline.io.readers.lakehouse.column_mapping import (
    find_stored_field,
    get_physical_name,
    map_field,
)
from pipeline.io.readers.storage import Storage
from pipeline.io.readers.storage_errors import build_storage_error
from pipeline.parsing.text import cast_to_string

_SUPPORTED_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview"),
}
_STATISTICS_PRECISION_MICROSECONDS = 1000
_CAUSE_SEPARATOR_PATTERN = re.compile(r"\s+\x1b\[31m↳\x1b\[0m ")  # a colored arrow on a new line
_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class _DataFile:
    """One Parquet `file` of a table that has `schema`.

    Attributes:
        mapping_mode: The table's `delta.columnMapping.mode`.
        partition: The typed values of the partition columns, which the file need not store.
        is_live: A mask of the file's first rows. The rows after its end are live too.
    """

    file: InputFile
    schema: pa.Schema
    mapping_mode: str
    partition: Mapping[str, pa.Scalar]
    is_live: pa.BooleanArray | None

    def iter_batches(self, names: list[str], batch_rows: int) -> Iterator[pa.RecordBatch]:
        """Yield the columns `names` of the rows that are not deleted."""
        with self.file.prefetch_content().open() as stream:
            parquet = pq.ParquetFile(
                stream,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",
            )
            fields, stored_fields = [self.schema.field(name) for name in names], {}
            for field in fields:
                stored = find_stored_field(field, list(parquet.schema_arrow), self.mapping_mode)
                if stored and field.name not in self.partition:
                    stored_fields[field.name] = map_field(field, stored, self.mapping_mode)
            offset = 0
            stored_names = [field.name for field in stored_fields.values()]
            for batch in parquet.iter_batches(batch_rows, columns=stored_names):
                columns = {
                    field.name: self._read_column(batch, field, stored_fields.get(field.name))
                    for field in fields
                }
                live_rows = pa.record_batch(columns) if columns else batch
                if self.is_live is not None:
                    mask = np.ones(len(batch), bool)
                    flags = self.is_live[offset : offset + len(batch)]
                    mask[: len(flags)] = flags.to_numpy(zero_copy_only=False)
                    live_rows = live_rows.filter(mask)
                offset += len(batch)
                yield live_rows

    def _read_column(
        self, batch: pa.RecordBatch, field: pa.Field, stored: pa.Field | None
    ) -> pa.Array:
        """Return the table's column `field`, which is `stored` in `batch`, or is a constant."""
        if stored:
            return batch[stored.name].cast(stored.type, safe=False).view(field.type)
        return pa.repeat(self.partition.get(field.name, pa.scalar(None, field.type)), len(batch))


def list_delta_files(storage: Storage, root: str, version: int | None) -> list[InputFile]:
    """Return the files of the table at `root`, by partition and then in the order of writing."""
    display_name = storage.format_path(root)
    try:
        uri = f"{storage.scheme}://{storage.format_path(root).partition('://')[2]}"
        table = DeltaTable(uri if storage.url else root, version, _build_storage_options(storage))
        features = set(table.protocol().reader_features or ())
        if unsupported := sorted(features - _SUPPORTED_READER_FEATURES):
            raise DataError(
                f"{display_name}: the Delta table uses the unsupported features "
                f"{quote_value(unsupported)}. Export it as Parquet.",
                path=display_name,
            )
        schema = pa.schema(table.schema().to_arrow())
        actions = pa.table(table.get_add_actions(flatten=True))
        masks = _read_deletion_vectors(table, storage) if "deletionVectors" in features else {}
    except (DeltaError, OSError) as error:
        cause = _CAUSE_SEPARATOR_PATTERN.sub(": ", str(error).strip())
        storage_error = build_storage_error(display_name, OSError(cause))
        if isinstance(storage_error, TransientError):
            raise storage_error from None
        raise DataError(
            f"{display_name}: the Delta table cannot be read ({cause})", path=display_name
        ) from None
    if not len(actions):
        return []

    snapshot = TableSnapshot(table=display_name, format="delta", version=table.version())
    mapping_mode = table.metadata().configuration.get("delta.columnMapping.mode", "none")
    keys = table.metadata().partition_columns
    order = [*(f"partition.{key}" for key in keys), "modification_time", "path"]
    actions = actions.sort_by([(name, "ascending") for name in order])
    time_ranges = _get_time_ranges(actions, schema, mapping_mode)
    values = {key: actions[f"partition.{key}"].cast(schema.field(key).type) for key in keys}
    texts = {key: cast_to_string(values[key]).to_pylist() for key in keys}
    files = []
    for index, action in enumerate(
        actions.select(["path", "size_bytes", "num_records"]).to_pylist()
    ):
        location = unquote(action["path"])
        path = storage.parse_location(location)
        is_absolute = path != location or path.startswith("/")
        path = path if is_absolute else posixpath.normpath(f"{root}/{path}")
        file = storage.build_file(path, action["size_bytes"])
        partition = {key: values[key][index] for key in keys}
        is_live = masks.pop(path, None)
        may_be_empty = action["num_records"] == 0 or (
            is_live is not None and not is_live.true_count
        )
        data_file = _DataFile(file, schema, mapping_mode, partition, is_live)
        scan = SnapshotScan(
            snapshot, schema, data_file.iter_batches, time_ranges[index], may_be_empty
        )
        files.append(replace(file, partition={key: texts[key][index] for key in keys}, scan=scan))
    if masks:
        raise DataError(
            f"{display_name}: has a deletion vector for {min(masks)}, which it does not list",
            path=display_name,
        )
    return files


def _get_time_ranges(
    actions: pa.Table, schema: pa.Schema, mapping_mode: str
) -> list[dict[str, tuple[int, int]]]:
    """Return the bounds that each of `actions` has for the date and time columns of its file."""
    ranges: list[dict[str, tuple[int, int]]] = [{} for _ in range(len(actions))]
    for field in schema:
        names = [f"{bound}.{get_physical_name(field, mapping_mode)}" for bound in ("min", "max")]
        if pa.types.is_temporal(field.type) and set(names) <= set(actions.column_names):
            starts, ends = (
                actions[name].cast(pa.timestamp("us"), safe=False).cast(pa.int64()).to_pylist()
                for name in names
            )
            for file_ranges, start, end in zip(ranges, starts, ends, strict=True):
                if start is not None and end is not None:
                    margin = _STATISTICS_PRECISION_MICROSECONDS
                    file_ranges[field.name] = start - margin, end + margin
    return ranges


def _read_deletion_vectors(table: DeltaTable, storage: Storage) -> dict[str, pa.BooleanArray]:
    """Return a mask of the live rows, at one bit per row, of each file that has deleted rows."""
    return {
        storage.parse_location(unquote(location.as_py())): mask.values
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors())
        for location, mask in zip(batch["filepath"], batch["selection_vector"], strict=True)
    }


def _build_storage_options(storage: Storage) -> dict[str, str]:
    """Return the options that direct the library's own S3 client to the same server as Arrow."""
    if not storage.url or storage.scheme != "s3":
        return {}
    url_options = dict(parse_qsl(storage.url.options))
    options = {"AWS_REGION": storage.filesystem.region or "us-east-1"}
    if endpoint := (
        url_options.get("endpoint_override")
        or os.environ.get("AWS_ENDPOINT_URL_S3")
        or os.environ.get("AWS_ENDPOINT_URL")
    ):
        if "://" not in endpoint:
            endpoint = f"{url_options.get('scheme', 'https')}://{endpoint}"
        options["AWS_ENDPOINT_URL"] = options["AWS_ENDPOINT_URL_S3"] = endpoint
        options["AWS_ALLOW_HTTP"] = str(endpoint.startswith("http://")).lower()
    if not storage.url.login:
        # With an endpoint, the library otherwise ignores profiles and the other standard sources.
        return options | {"AWS_FORCE_CREDENTIAL_LOAD": "true"}
    access_key, _, secret_key = map(unquote, storage.url.login.partition(":"))
    return options | {"AWS_ACCESS_KEY_ID": access_key, "AWS_SECRET_ACCESS_KEY": secret_key}
