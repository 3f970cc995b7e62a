"""List the data files of a table's snapshot, through the library of its format."""

import posixpath

from pipeline.common.errors import DataError
from pipeline.common.extras import require_extra
from pipeline.common.logging import get_logger
from pipeline.io.readers.files import InputFile
from pipeline.io.readers.layouts import Layout, TableRoot
from pipeline.io.readers.storage import Storage

logger = get_logger(__name__)


def list_snapshot_files(
    storage: Storage, table: TableRoot, version: int | str | None
) -> list[InputFile]:
    """Return the files of `table` at `version`, or at its current snapshot if that is None.

    `version` is a number for Delta, and the name of a metadata file for Iceberg.
    """
    display_name = storage.format_path(table.path)
    if table.layout is Layout.DELTA:
        require_extra("delta", "deltalake", "reading a Delta table", display_name)
        from pipeline.io.readers.lakehouse.delta import list_delta_files

        files = list_delta_files(storage, table.path, None if version is None else int(version))
    elif table.layout is Layout.ICEBERG:
        require_extra("iceberg", "pyiceberg", "reading an Iceberg table", display_name)
        from pipeline.io.readers.lakehouse.iceberg import list_iceberg_files

        files = list_iceberg_files(storage, table.path, None if version is None else str(version))
    else:
        raise DataError(
            f"{display_name}: is a {table.layout} table, whose files may contain deleted rows. "
            "Export it as Parquet, Delta or Iceberg.",
            path=display_name,
        )
    if files and (scan := files[0].scan):
        state = scan.snapshot.metadata_file or f"version {scan.snapshot.version}"
        logger.info(f"Reading the {table.layout} table {display_name} at {state}.")
    return files


def get_conventional_path(table: TableRoot, file: InputFile) -> str:
    """Return the path that `file` would have in the `key=value` directories of its partition.

    A writer may put it anywhere, but a user who names such a directory means the partition.
    """
    directories = ["data"] if table.layout is Layout.ICEBERG else []
    directories += (f"{key}={value}" for key, value in file.partition.items())
    return posixpath.join(table.path, *directories, posixpath.basename(file.path))
