"""Read and write the lineage in a version's training state."""

import os
import shutil
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from pipeline.common.errors import ArtifactError
from pipeline.common.filesystem import (
    FORMAT_VERSION,
    load_array_groups,
    require_known_format,
    save_array_groups,
)
from pipeline.datasets.lineage.identity import IdentitySchema
from pipeline.datasets.lineage.legacy import LegacyLineage, LegacySummary
from pipeline.datasets.lineage.record import DataLineage, Horizon, Segment
from pipeline.export.checksums import CHECKSUMS_FILE, verify_checksum
from pipeline.export.model_version import ModelVersion

_FIRST_FORMAT_WITH_ENTRIES = 3
_MANIFEST_FILE = "lineage.json"
_SEGMENT_FILE = "lineage-{}.parquet"
_LEGACY_FILE = "seen.npz"
_LEGACY_GROUP, _LEGACY_ARRAY = "rows", "keys"  # the stored names of its row hashes


class _StoredSegment(BaseModel):
    """A `Segment`, with the index of its schema in `_Manifest.schemas`."""

    schema_index: int
    row_count: int
    first_time: int
    last_time: int


class _Manifest(BaseModel):
    """The contents of `_MANIFEST_FILE`. The model card has the rest of a `DataLineage`."""

    format: int = FORMAT_VERSION
    schemas: list[IdentitySchema] = []
    segments: list[_StoredSegment] = []
    horizon: Horizon = Horizon()
    legacy: LegacySummary | None = None


def write_lineage(state_directory: Path, lineage: DataLineage) -> None:
    """Store `lineage`, with hard links to its segments where the file system allows them."""
    schemas = list(dict.fromkeys(segment.schema for segment in lineage.segments))
    stored_segments = []
    for index, segment in enumerate(lineage.segments):
        _link_or_copy(segment.path, state_directory / _SEGMENT_FILE.format(index))
        stored_segments.append(
            _StoredSegment(
                schema_index=schemas.index(segment.schema),
                row_count=segment.row_count,
                first_time=segment.first_time,
                last_time=segment.last_time,
            )
        )
    manifest = _Manifest(schemas=schemas, segments=stored_segments, horizon=lineage.horizon)
    if legacy := lineage.legacy:
        manifest.legacy = legacy.summary
        groups = {_LEGACY_GROUP: {_LEGACY_ARRAY: legacy.row_hashes}}
        save_array_groups(state_directory / _LEGACY_FILE, groups)
    (state_directory / _MANIFEST_FILE).write_text(manifest.model_dump_json(), "utf-8")


def read_lineage(version: ModelVersion) -> DataLineage:
    """Return what `version` was trained on, as far as its state still has the files."""
    card = version.card
    if card.format < _FIRST_FORMAT_WITH_ENTRIES:
        manifest = _Manifest(legacy=LegacySummary.from_card(card))
    else:
        manifest = _read_manifest(version.find_state_file(_MANIFEST_FILE))
    segments = [
        Segment(
            path,
            manifest.schemas[stored.schema_index],
            **stored.model_dump(exclude={"schema_index"}),
        )
        for index, stored in enumerate(manifest.segments)
        if (path := version.find_state_file(_SEGMENT_FILE.format(index)))
    ]
    legacy = None
    if manifest.legacy:
        row_hashes = _read_legacy_hashes(version.find_state_file(_LEGACY_FILE))
        legacy = LegacyLineage(manifest.legacy, row_hashes)
    return DataLineage(card.files, segments, manifest.horizon, legacy, card.newest_time)


def copy_state_file(source: str, destination: str) -> None:
    """Copy a file of a version's state for another version, which shares it if it is a segment.

    Raises:
        ArtifactError: `source` is corrupt. Its copy would otherwise get a valid checksum.
    """
    if Path(source).name == CHECKSUMS_FILE:
        return
    verify_checksum(Path(source))
    if Path(source).match(_SEGMENT_FILE.format("*")):
        _link_or_copy(Path(source), Path(destination))
    else:
        shutil.copy2(source, destination)


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)


def _read_manifest(path: Path | None) -> _Manifest:
    if not path:
        return _Manifest()
    try:
        manifest = _Manifest.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise ArtifactError(f"{path} is corrupt. Remove it, and run again.", path=path) from error
    require_known_format(manifest.format, path)
    return manifest


def _read_legacy_hashes(path: Path | None) -> np.ndarray:
    if not path:
        return np.empty(0, np.uint64)
    return load_array_groups(path)[_LEGACY_GROUP][_LEGACY_ARRAY]
