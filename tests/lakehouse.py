"""Write Delta and Iceberg tables, with the row-level deletes that their libraries cannot write."""

import base64
import json
import struct
import uuid
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg import manifest
from pyiceberg.catalog import Catalog
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.partitioning import UNPARTITIONED_PARTITION_SPEC
from pyiceberg.table import CommitTableResponse, Table
from pyiceberg.table.metadata import new_table_metadata
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER
from pyiceberg.table.update import AddSnapshotUpdate, SetSnapshotRefUpdate, update_table_metadata
from pyroaring import BitMap64

DELETION_VECTOR_MAGIC = 1681511377


def append_delta_commit(root, actions):
    log_directory = root / "_delta_log"
    version = len(list(log_directory.glob("*.json")))
    (log_directory / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def read_delta_actions(root, action_type):
    lines = (line for path in sorted(root.glob("_delta_log/*.json")) for line in path.open())
    return [action[action_type] for action in map(json.loads, lines) if action_type in action]


def add_deletion_vector(root, add_action, row_indices):
    """Commit an inline deletion vector for the `row_indices` of the file of `add_action`."""
    bitmap = struct.pack("<i", DELETION_VECTOR_MAGIC) + BitMap64(row_indices).serialize()
    deletion_vector = {
        "storageType": "i",
        "pathOrInlineDv": base64.z85encode(bitmap + bytes(-len(bitmap) % 4)).decode(),
        "sizeInBytes": len(bitmap),
        "cardinality": len(row_indices),
    }
    remove_action = {"path": add_action["path"], "dataChange": True, "deletionTimestamp": 1}
    append_delta_commit(
        root, [{"remove": remove_action}, {"add": add_action | {"deletionVector": deletion_vector}}]
    )


class DirectoryCatalog(NoopCatalog):
    """Writes each commit as the next metadata file, and keeps no pointer to it."""

    def commit_table(self, table, requirements, updates):
        metadata = update_table_metadata(table.metadata, updates)
        version = int(Path(table.metadata_location).name[:5]) + 1
        location = write_iceberg_metadata(metadata, version)
        return CommitTableResponse(metadata=metadata, metadata_location=location)


def write_iceberg_metadata(metadata, version):
    path = Path(metadata.location, "metadata", f"{version:05}-{uuid.uuid4()}.metadata.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(metadata.model_dump_json())
    return str(path)


def create_iceberg_table(root, schema):
    metadata = new_table_metadata(
        Catalog._convert_schema_if_needed(schema),
        UNPARTITIONED_PARTITION_SPEC,
        UNSORTED_SORT_ORDER,
        str(root),
    )
    location = write_iceberg_metadata(metadata, 0)
    return Table(("t",), metadata, location, PyArrowFileIO(), DirectoryCatalog("directory"))


class DeleteManifestWriter(manifest.ManifestWriterV2):
    def content(self):
        return manifest.ManifestContent.DELETES


def add_iceberg_deletes(table, data_file, row_indices, content):
    """Commit a delete file of type `content`, which lists the `row_indices` of `data_file`."""
    parent, prefix = table.current_snapshot(), f"{table.location()}/metadata/{uuid.uuid4()}"
    snapshot_id, sequence_number = parent.snapshot_id + 1, parent.sequence_number + 1
    paths = [data_file.file_path] * len(row_indices)
    pq.write_table(pa.table({"file_path": paths, "pos": row_indices}), f"{prefix}.parquet")
    delete_file = manifest.DataFile.from_args(
        content=content,
        file_path=f"{prefix}.parquet",
        file_format=manifest.FileFormat.PARQUET,
        partition=data_file.partition,
        record_count=len(row_indices),
        file_size_in_bytes=1,
    )
    output = table.io.new_output(f"{prefix}-m0.avro")
    with DeleteManifestWriter(table.spec(), table.schema(), output, snapshot_id, "null") as writer:
        writer.add(manifest.ManifestEntry.from_args(data_file=delete_file))
    output = table.io.new_output(f"{prefix}.avro")
    with manifest.write_manifest_list(
        2, output, snapshot_id, parent.snapshot_id, sequence_number, "null"
    ) as list_writer:
        list_writer.add_manifests([writer.to_manifest_file(), *parent.manifests(table.io)])
    snapshot = Snapshot(
        snapshot_id=snapshot_id,
        parent_snapshot_id=parent.snapshot_id,
        sequence_number=sequence_number,
        manifest_list=output.location,
        summary=Summary(Operation.DELETE),
    )
    reference = SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=snapshot_id)
    table.catalog.commit_table(table, (), (AddSnapshotUpdate(snapshot=snapshot), reference))
