"""The model card, `assets.extra/model.json`: how a version was trained, and its metrics.

The field names are the stored JSON keys, and must not be renamed.
"""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from pipeline.common.filesystem import FORMAT_VERSION
from pipeline.config.model_spec import ModelSpec


class Decile(BaseModel):
    """One point of the calibration curve: a tenth of the rows, ordered by prediction."""

    mean_score: float  # the mean predicted probability
    observed_rate: float  # the positive rate


class RegressionMetrics(BaseModel):
    """The metrics of a regression target. A metric that is undefined on the rows is None."""

    rows: int  # the number of rows with a known target
    observed_mean: float  # the mean target
    mean_score: float  # the mean prediction
    mean_over_observed: float | None  # the calibration ratio
    gini: float | None  # normalized Gini: 0 for a random ordering, and 1 for a perfect one


class Metrics(BaseModel):
    """The metrics of a binary label. One that is undefined, such as AUC on one class, is None."""

    rows: int  # the number of rows
    negative_keep_rate: float  # the negative down-sampling rate that the metrics correct for
    auc: float | None  # the area under the ROC curve
    auc_interval: tuple[float, float] | None  # its 95% confidence interval
    auc_standard_error: float | None  # its DeLong standard error
    gauc: float | None  # the mean AUC within each value of `group`
    # Its 95% confidence interval, and the mean NDCG within each group. Each is absent if undefined.
    gauc_interval: tuple[float, float] | None = Field(None, exclude_if=lambda value: value is None)
    ndcg: float | None = Field(None, exclude_if=lambda value: value is None)
    logloss: float  # the mean log loss, in nats
    logloss_standard_error: float  # its standard error
    relative_logloss: float | None  # normalized entropy: over the log loss of `observed_rate`
    observed_rate: float  # the positive rate
    mean_score: float  # the mean predicted probability
    mean_over_observed: float | None  # the calibration ratio
    calibration_error: float  # the mean absolute difference of prediction and rate, by decile
    deciles: list[Decile]  # by ascending prediction
    # With several labels, the metrics of each output. One with no labelled row is absent.
    labels: dict[str, Metrics | RegressionMetrics] = Field(
        default={}, exclude_if=lambda labels: not labels
    )


class ValidationPoint(BaseModel):
    """The validation metrics at one point of the learning curve."""

    epochs: float  # the epochs that were completed
    logloss: float  # the mean log loss, in nats
    relative_logloss: float  # the normalized entropy
    auc: float  # the area under the ROC curve


class DataFile(BaseModel):
    """A file that the model was trained on."""

    name: str  # for display
    rows: int  # the number of rows
    digest: int  # a hash of the rows that does not depend on their order


class TableSnapshot(BaseModel, frozen=True):
    """The state of a Delta or Iceberg table that was read."""

    table: str  # the path or URL of its root, without credentials
    format: Literal["delta", "iceberg"]
    version: int  # Delta's version number, or Iceberg's snapshot id
    metadata_file: str | None = None  # Iceberg's, which also fixes the schema


class RowCounts(BaseModel):
    """What a run did with the rows of its log. Without a warm start, all are new."""

    new: int = 0  # rows that no earlier run used
    corrected: int = 0  # earlier rows, trained on for a label that has changed
    matured: int = 0  # other earlier rows, trained on for a label that was unknown
    skipped: int = 0  # the remaining earlier rows
    unverified: int = 0  # those of the skipped rows that are beyond the horizon of the record

    def describe_counts(self) -> str:
        """Return a phrase such as "2,000 new, 15 corrected, 12,000 skipped as already used"."""
        matured = f"{self.matured:,} with a newly matured label, " if self.matured else ""
        return (
            f"{self.new:,} new, {self.corrected:,} corrected, {matured}"
            f"{self.skipped:,} skipped as already used"
        )


class FeatureDistribution(BaseModel):
    """How a feature's values are distributed over its embedding rows: the baseline for drift."""

    missing: float  # the fraction of examples whose value is missing
    unknown: float  # the OOV fraction of values, on examples that were not trained on
    rows: list[int]  # the indices of the most frequent embedding rows
    shares: list[float]  # fractions of in-vocabulary values: for each of `rows`, then all others


class FeatureSummary(BaseModel):
    """A feature's distribution, independent of any vocabulary: the baseline for the data checks."""

    rows: int  # the number of examples that were summarized
    missing: float  # the fraction of them without a value
    list_length: float | None = None  # the mean number of items of a list that is not empty
    quantiles: list[float] = []  # of a number, evenly spaced from its minimum to its maximum


class ColumnCard(BaseModel):
    """The summary of one feature."""

    reason: str  # why the feature has its type
    distinct: int  # distinct values: in all rows if it has a vocabulary, otherwise in a sample
    known: int | None  # the vocabulary size, if it has a vocabulary
    buckets: int | None  # the number of hash buckets, if it has a vocabulary
    usage: FeatureDistribution  # its distribution in training
    summary: FeatureSummary | None = None  # of the training rows; None before format 3
    importance: float  # permutation importance: the drop in validation AUC when it is shuffled


class TableCard(BaseModel):
    """The summary of one side table."""

    rows: int  # the number of rows
    keys: int  # the number of distinct keys
    matched: float  # the fraction of the log's rows that the join matched
    digest: str | None = None  # a hash of its contents; None in format 2
    newest_time: int | None = None  # its last update in Unix seconds, if it has a `time`
    replaced: list[str] = []  # the digests of the earlier tables that `refresh` replaced
    snapshots: list[TableSnapshot] = []  # of the Delta and Iceberg tables that it was read from


class CounterCard(BaseModel):
    """The constants of one counter, and what it has counted. Times are Unix seconds."""

    prior_rate: float  # the rate of an unseen key, toward which all rates are smoothed
    unit_weight: float  # the example weight that counts as one impression
    trained_until: int | None = None  # the end of the training rows' last hour, if they have times
    refreshed_until: int | None = None  # the same for `refreshed_rows`
    refreshed_rows: int = 0  # rows that `refresh` added, and that no run has trained on

    @property
    def counted_until(self) -> int | None:
        """The end of the last hour that was counted, or None without event times."""
        return max(filter(None, [self.trained_until, self.refreshed_until]), default=None)


class FeatureInteraction(BaseModel):
    """The factorization machine's term for one pair of features."""

    columns: tuple[str, str]  # the two feature names
    strength: float  # the standard deviation of the term, in logits


class BaselineComparison(BaseModel):
    """This version's metrics minus those of the baseline, the version that was live."""

    live_version: int  # the baseline's version number
    paired_rows: int  # this run's rows that neither trained on; 0 if stored metrics were compared
    trusted_rows: int = 0  # rows of the gate's holdout set from earlier runs, also evaluated
    auc: float  # the difference in AUC
    auc_standard_error: float  # its standard error
    relative_logloss: float  # the difference in normalized entropy
    relative_logloss_standard_error: float  # its standard error


class ResolvedSettings(BaseModel):
    """The hyperparameters that were used, whether configured or chosen from the data."""

    embedding_dim: int  # the embedding dimension
    hidden_units: list[int]  # the width of each MLP layer
    batch_size: int  # examples per step, over all workers
    penalty: float  # the L2 regularization coefficient
    epochs: float  # the epochs that were trained
    learning_rate_scale: float = 1  # on the embeddings and the MLP; below 1 for a weak signal


class PositionAverage(BaseModel):
    """The logged positions of one label's head, over which the export averages its output."""

    positions: list[int | None]  # the first position of each bucket; None for a missing one
    fractions: list[float]  # of the rows, in each bucket
    offsets: list[float]  # what each bucket adds to the calibrated logit
    shift: float  # added in serving only, so that the mean is that at the logged positions


class HeadCalibration(BaseModel):
    """The calibration of one label's head: the export computes `slope * logit + intercept`."""

    slope: float  # fitted on held-out rows, and shrunk by its uncertainty
    slope_standard_error: float  # its posterior standard deviation
    intercept: float  # makes the mean prediction equal the observed mean
    position_average: PositionAverage | None = None  # None if the model has no `position`


class RunMetadata(BaseModel):
    """The duration and throughput of the run that produced a version."""

    seconds: float  # wall-clock time of the run, up to the creation of the card
    training_seconds: float  # time spent in training steps
    gate_seconds: float = 0  # time spent in the gate
    trained_rows: int  # examples processed, counted once per epoch
    workers: int  # the number of workers
    exchanged_bytes_per_step: int  # sent by one worker


class ModelCard(BaseModel):
    """The contents of `model.json`."""

    format: int = FORMAT_VERSION  # of the version's stored files
    version: int = 0  # the version number; 0 until it is published
    created: datetime  # when the card was created
    demo: bool  # whether it was trained on the built-in demo data
    warm_started_from: int | None  # the version that initialized its weights
    refreshed_from: int | None = None  # the version whose weights and metrics `refresh` copied
    weights_from: int | None = None  # the version that trained them, after any number of refreshes
    config: ModelSpec  # the resolved schema
    settings: ResolvedSettings  # the resolved hyperparameters
    files: list[DataFile]  # all training files, including those of warm-start ancestors
    snapshots: list[TableSnapshot] = []  # of the Delta and Iceberg tables in this run's log
    rows: RowCounts | None = None  # of this run's log; None before format 3
    train_rows: int  # the number of training rows
    newest_time: int | None  # the latest event time that it was trained on, in Unix seconds
    labels_as_of: int | None = None  # the log's watermark in Unix seconds, if a label has a delay
    held_out: bool  # validation rows were split from the training files, and trained on afterwards
    calibration: dict[str, HeadCalibration] = {}  # by label; empty before format 3
    valid: Metrics  # on the validation rows, without the calibration slope, which is fitted on them
    validated_version: int | None = None  # whose `valid` this is, if the run had no such rows
    test: Metrics | None = None  # on the `--test` files
    change: BaselineComparison | None = None  # None if there was no baseline
    curve: list[ValidationPoint] = []  # the learning curve
    columns: dict[str, ColumnCard]  # by feature name
    left_out: dict[str, str]  # the reason for each column that is not a feature
    tables: dict[str, TableCard] = {}  # by side table name
    counters: dict[str, CounterCard] = {}  # by counter name
    pairs: list[FeatureInteraction]  # the strongest pairwise interactions
    run: RunMetadata  # duration and throughput

    @property
    def weights_version(self) -> int:
        """The version that trained these weights: this one, unless it is a refresh."""
        return self.weights_from or self.refreshed_from or self.version

    @property
    def feature_distributions(self) -> dict[str, FeatureDistribution]:
        """The training distribution of each feature, by name."""
        return {name: feature_card.usage for name, feature_card in self.columns.items()}
