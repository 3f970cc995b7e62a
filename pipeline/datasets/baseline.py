"""What the dataset stages need to know about the data of the live version."""

from dataclasses import dataclass, field

import pyarrow as pa

from pipeline.datasets.counters.state import CounterState
from pipeline.datasets.hourly_statistics import EMPTY_HOURLY_STATISTICS, HourlyStatistics
from pipeline.datasets.labels import LabelRate
from pipeline.datasets.lineage.record import DataLineage
from pipeline.datasets.rate_estimation import RateReferences


@dataclass(frozen=True)
class BaselineState:
    """The data state of the baseline, which is the live version. The default means there is none.

    Attributes:
        lineage: The files and rows that the baseline was trained on.
        hourly_statistics: The traffic and positives of its last week.
        reference_holdout: The gate's holdout set: rows of earlier runs that none trained on.
        is_warm_start: Whether this run continues from the baseline's weights.
        watermark: The latest event time that it had seen, if a label has a delay.
        may_skip_labels: Whether a warm start may leave a gap in a delayed label.
        positive_rate: The rate that its main label was calibrated to.
        auxiliary_rates: The rates that its other labels were calibrated to.
        rate_references: Each label's mean in the regimes that the gate has accepted.
        counters: For a warm start, those of its counters that this run continues, by name.
    """

    lineage: DataLineage = field(default_factory=DataLineage)
    hourly_statistics: HourlyStatistics = EMPTY_HOURLY_STATISTICS
    reference_holdout: pa.RecordBatch | None = None
    is_warm_start: bool = False
    watermark: int | None = None
    may_skip_labels: bool = False
    positive_rate: float = 0
    auxiliary_rates: dict[str, LabelRate] = field(default_factory=dict)
    rate_references: dict[str, RateReferences] = field(default_factory=dict)
    counters: dict[str, CounterState] = field(default_factory=dict)
