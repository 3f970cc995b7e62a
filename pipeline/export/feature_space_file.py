"""Writes and reads a version's feature space: `layout.json` and two of its variables."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import numpy as np

from pipeline.common.errors import ArtifactError
from pipeline.common.runtime import tf
from pipeline.config.model_spec import ModelSpec
from pipeline.export.paths import EXTRA_ASSETS_DIRECTORY, FEATURE_SPACE_FILE
from pipeline.features.base import FeatureSlot
from pipeline.features.feature_space import FeatureSpace

FINGERPRINTS_VARIABLE = "fingerprints"  # [R]: the hash of each embedding row's value
ROW_BUCKETS_VARIABLE = "row_buckets"  # [R]: the hash bucket of each embedding row

_READ_ERRORS = (OSError, ValueError, TypeError, LookupError, RuntimeError, tf.errors.OpError)


def write_feature_space(directory: Path, feature_space: FeatureSpace) -> None:
    """Write the slots of `feature_space` to `layout.json` in the version `directory`."""
    records = []
    for slot in feature_space.slots:
        record = asdict(slot) | {"statistics": slot.statistics.tolist()}
        del record["feature"]  # it is in the model card
        records.append(record)
    (directory / EXTRA_ASSETS_DIRECTORY).mkdir()
    (directory / FEATURE_SPACE_FILE).write_text(json.dumps(records))


def read_feature_space(directory: Path, spec: ModelSpec) -> FeatureSpace:
    """Return the feature space, without side tables, of the version of `spec` in `directory`."""
    try:
        records = json.loads((directory / FEATURE_SPACE_FILE).read_text())
        features = spec.features
        slots = [
            FeatureSlot(
                **record | {"statistics": np.array(record["statistics"])},
                feature=features[record["name"]],
            )
            for record in records
        ]
    except _READ_ERRORS as error:
        raise _build_corruption_error(directory) from error
    fingerprints, buckets = read_variables(directory, [FINGERPRINTS_VARIABLE, ROW_BUCKETS_VARIABLE])
    return FeatureSpace(spec, slots, fingerprints, buckets)


def read_variables(directory: Path, names: Iterable[str]) -> list[np.ndarray]:
    """Return the saved variables `names` of the version in `directory`."""
    try:
        variables = tf.train.load_checkpoint(str(directory / "variables" / "variables"))
        return [variables.get_tensor(name) for name in names]
    except _READ_ERRORS as error:
        raise _build_corruption_error(directory) from error


def read_feature_statistics(directory: Path) -> dict[str, np.ndarray]:
    """Return the fitted statistics of each feature of the version in `directory`, by name."""
    try:
        records = json.loads((directory / FEATURE_SPACE_FILE).read_text())
        return {record["name"]: np.array(record["statistics"]) for record in records}
    except _READ_ERRORS as error:
        raise _build_corruption_error(directory) from error


def _build_corruption_error(directory: Path) -> ArtifactError:
    return ArtifactError(
        f"{directory} is corrupt: its feature layout or its variables cannot be read. "
        "Copy it again, or roll it back.",
        path=directory,
    )
