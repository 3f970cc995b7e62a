"""What the gate knows about earlier runs, and how a version stores it."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from pipeline.common.checks import Check
from pipeline.common.errors import ArtifactError
from pipeline.common.filesystem import FORMAT_VERSION, require_known_format
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.hourly_statistics import EMPTY_HOURLY_STATISTICS, NO_TIME, HourlyStatistics
from pipeline.datasets.labels import LabelRate
from pipeline.export.model_version import PRIVATE_FILE_MODE, ModelVersion
from pipeline.io.spool import as_batch
from pipeline.validation.daily_statistics import DayStatistics
from pipeline.validation.reference_holdout import Holdout, convert_holdout, decode_rows

_HISTORY_FILE = "trusted.parquet"
_PREVIOUS_HOLDOUT_FILE = "previous-holdout.parquet"
_LAST_FORMAT_WITH_RUNS = 2


class _HistoryMetadata(BaseModel):
    """The JSON in the history file's Parquet metadata. `RunHistory` describes the fields."""

    format: int = FORMAT_VERSION
    days: list[DayStatistics]
    calibrated_rates: dict[str, LabelRate]
    table_correlations: dict[str, float] = {}
    traffic: list[list[float]]  # `hourly_statistics`


@dataclass(frozen=True)
class RunHistory:
    """The gate's state after a published run.

    Attributes:
        days: The accepted days, oldest first.
        calibrated_rates: The mean that each label of the model was calibrated to.
        table_correlations: For each table feature, the correlation across its last update.
        hourly_statistics: The traffic and positives of the last week, by hour.
        reference_holdout: The holdout set.
        previous_holdout: The holdout set from before the last accepted change of regime.
    """

    days: list[DayStatistics] = field(default_factory=list)
    calibrated_rates: dict[str, LabelRate] = field(default_factory=dict)
    table_correlations: dict[str, float] = field(default_factory=dict)
    hourly_statistics: HourlyStatistics = EMPTY_HOURLY_STATISTICS
    reference_holdout: Holdout = None
    previous_holdout: Holdout = None

    @classmethod
    def from_version(cls, version: ModelVersion) -> Self:
        """Read the history of `version`. For format 1, or without state, it has only a size."""
        if not (path := version.find_state_file(_HISTORY_FILE)):
            # The card's rate is no reference: its validation rows may be those of one evening.
            return cls([DayStatistics(hour=NO_TIME, row_count=version.card.train_rows, rates={})])
        previous_path = version.find_state_file(_PREVIOUS_HOLDOUT_FILE)
        try:
            table = pq.ParquetFile(path).read()
            previous_table = pq.ParquetFile(previous_path).read() if previous_path else None
            require_known_format(int(table.schema.metadata[b"format"]), path)
            fields = json.loads(table.schema.metadata[b"history"])
            if fields["format"] <= _LAST_FORMAT_WITH_RUNS:
                fields = _migrate_runs(fields, version.card.config.label)
            metadata = _HistoryMetadata.model_validate(fields)
        except (pa.ArrowException, KeyError, TypeError, ValueError) as error:
            raise ArtifactError(
                f"{path} is corrupt. Remove it, and run the command again.", path=path
            ) from error
        return cls(
            metadata.days,
            metadata.calibrated_rates,
            metadata.table_correlations,
            HourlyStatistics.from_array(np.array(metadata.traffic).reshape(4, -1)),
            as_batch(table) if table else None,
            as_batch(previous_table) if previous_table else None,
        )

    def write_state(self, state_directory: Path) -> None:
        """Write each holdout set as Parquet, the current one with the other fields as metadata."""
        history = _HistoryMetadata(
            days=self.days,
            calibrated_rates=self.calibrated_rates,
            table_correlations=self.table_correlations,
            traffic=self.hourly_statistics.to_array().tolist(),
        )
        metadata = {"format": str(FORMAT_VERSION), "history": history.model_dump_json()}
        _write_rows(state_directory / _HISTORY_FILE, self.reference_holdout, metadata)
        if self.previous_holdout:
            _write_rows(state_directory / _PREVIOUS_HOLDOUT_FILE, self.previous_holdout, {})

    def restrict_to_spec(self, spec: ModelSpec, baseline_spec: ModelSpec) -> RunHistory:
        """Return what of this history, recorded under `baseline_spec`, applies to `spec`."""
        if (spec.label, str(spec.positive)) != (baseline_spec.label, str(baseline_spec.positive)):
            return RunHistory()
        return replace(
            self,
            reference_holdout=convert_holdout(self.reference_holdout, spec, baseline_spec),
            previous_holdout=convert_holdout(self.previous_holdout, spec, baseline_spec),
        )


def _write_rows(path: Path, rows: Holdout, metadata: dict[str, str]) -> None:
    table = decode_rows(rows) if rows else pa.table({})
    path.touch(PRIVATE_FILE_MODE)
    pq.write_table(table.replace_schema_metadata(metadata), path)


def _migrate_runs(fields: dict[str, Any], label: str) -> dict[str, Any]:
    """Convert the metadata of format 2, in which each entry of `days` is one run."""
    days = [
        DayStatistics(
            hour=NO_TIME,
            row_count=run["rows"],
            rates={label: LabelRate.from_positives(run["rate"], run["positives"])} | run["others"],
            accepted=frozenset(Check if run["forced"] else ()),
        )
        for run in fields["days"]
    ]
    return {"days": days, "calibrated_rates": days[-1].rates, "traffic": fields["traffic"]}
