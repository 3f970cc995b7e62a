"""The config sections that have the same form before and after schema inference."""

import re
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from pipeline.config.section import Section, define_setting

_DELAY_PATTERN = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) *([smhdw])")
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}

Variant = Literal["deepfm", "fm", "deep"]
LabelValue = str | int | float | bool


class DataSettings(Section):
    """`[data]`: how files are read."""

    names: list[str] | None = define_setting(None, "column names, for files with no header")
    encoding: str = define_setting("utf-8", "the encoding of text files, such as `gbk`")
    separator: str | None = define_setting(
        None, "the field delimiter; default: inferred", min_length=1, max_length=1
    )
    quoted: bool | None = define_setting(None, "false if quotes are literal text, as in Hive")
    decimal: Literal[".", ","] | None = define_setting(None, "the decimal separator, `.` or `,`")
    as_written: list[str] = define_setting([], "columns in which `5,9` is not parsed as 5.9")
    feature_index: str | None = define_setting(None, "the contents of a `--feature-index` file")
    first_index: Literal[0, 1] = define_setting(0, "the lowest feature index in libsvm files")
    max_bad_rows: float = define_setting(
        0, "the maximum fraction of invalid rows to skip", ge=0, lt=1
    )

    def add_as_written(self, columns: list[str]) -> Self:
        """Return a copy whose `as_written` also lists `columns`."""
        return self.replace(as_written=list(dict.fromkeys([*self.as_written, *columns])))


class LabelSettings(Section):
    """`[labels.NAME]`: one prediction target."""

    kind: Literal["binary", "amount"] = define_setting(
        "binary", "`binary`, or `amount` for a non-negative regression target"
    )
    given: str | None = define_setting(None, "the parent label: the previous step of its funnel")
    delay: str | None = define_setting(
        None, "the attribution window after the parent event, such as `10m` or `7d`"
    )
    positive: LabelValue | None = define_setting(None, "the value of the positive class")
    negative: LabelValue | None = define_setting(None, "the value of the negative class")

    @model_validator(mode="after")
    def _check_delay(self) -> Self:
        if self.delay is not None and not _DELAY_PATTERN.fullmatch(self.delay):
            raise ValueError('delay must be a number followed by s, m, h, d or w, such as "7d"')
        return self

    @property
    def delay_seconds(self) -> float:
        """`delay` in seconds, or 0 if it is not set."""
        match = _DELAY_PATTERN.fullmatch(self.delay or "")
        return float(match[1]) * _SECONDS_PER_UNIT[match[2]] if match else 0


class ScoreSettings(Section):
    """`[score]`: the formula of the `score` output."""

    weights: dict[str, float] = define_setting(
        {}, "the weight of each output in the sum; default: the main label only"
    )
    times: str | None = define_setting(
        None, "a numeric feature that multiplies the sum, such as a bid; missing counts as 0"
    )


class TableSettings(Section):
    """`[tables.NAME]`: one side table."""

    files: list[str] = define_setting([], "paths or URLs; paths are relative to the config file")
    key: str | None = define_setting(
        None, "the join key; default: the only column that it shares with the log"
    )
    log_key: str | None = define_setting(None, "the log's name for the key; default: `key`")
    time: str | None = define_setting(
        None, "the column with each row's update time, for a point-in-time join"
    )
    served: bool = define_setting(
        True, "if false, the table is not exported and callers send its features"
    )

    @property
    def key_feature(self) -> str:
        """The name of the join key in the log, in the model and in requests."""
        return str(self.log_key or self.key)


class CounterSettings(Section):
    """`[counters.NAME]`: one counter."""

    keys: list[str] = Field(description="the features whose values form a key", min_length=1)


class ModelSettings(Section):
    """`[model]`: the network and its vocabularies. `None` is chosen from the size of the data."""

    variant: Variant = define_setting("deepfm", "`deepfm`, `fm` (no MLP) or `deep` (MLP only)")
    embedding_dim: int | None = define_setting(None, "the embedding dimension", gt=0, le=1024)
    hidden_units: list[PositiveInt] | None = define_setting(
        None, "the width of each MLP layer", min_length=1
    )
    bucket_factor: float = define_setting(10, "hash buckets per vocabulary entry", ge=1, le=1000)
    min_count: int = define_setting(
        2, "the minimum frequency of a vocabulary entry; rarer values are OOV", gt=0
    )
    max_values: int = define_setting(
        5_000_000, "the maximum total vocabulary size; the most frequent values are kept", gt=0
    )


class TrainingSettings(Section):
    """`[training]`: the optimization. `None` is chosen from the size of the data."""

    batch_size: int | None = define_setting(None, "examples per step, over all workers", gt=0)
    epochs: int | None = define_setting(None, "the maximum number of epochs", gt=0)
    early_stopping: bool = define_setting(
        True, "if false, train for `epochs` (default 5) and keep the final weights"
    )
    penalty: float | None = define_setting(None, "L2 regularization of the embeddings", ge=0)
    seed: int = define_setting(
        0, "the random seed of the split, the shuffle and the initial weights", ge=0, lt=2**31
    )
    forget_after: int | None = define_setting(
        None, "evict a value from the vocabulary after this many warm starts without it", gt=0
    )
    checkpoint_seconds: int = define_setting(15, "the minimum interval between checkpoints", ge=0)


class ValidationSettings(Section):
    """`[validation]`: the largest value that passes each of the gate's checks, by its name."""

    row_count: float = define_setting(
        3, "factor by which a log is smaller than a usual day, without a warm start", ge=1
    )
    calibration_shift: float = define_setting(
        1.25, "factor between a label's mean and its usual mean", ge=1
    )
    slice_rate: float = define_setting(
        1.7, "factor by which one slice's positive rate moves against the others'", ge=1
    )
    click_burst: float = define_setting(
        3, "factor by which one id's odds exceed the live version's prediction", ge=1
    )
    missing_values: float = define_setting(0.4, "rise in a feature's missing fraction", ge=0)
    list_length: float = define_setting(
        1.5, "factor by which a feature's lists become shorter", ge=1
    )
    numeric_shift: float = define_setting(
        1.2, "factor by which shifted numeric features move the mean score", ge=1
    )
    label_signal: float = define_setting(
        0.15, "fraction of a label's usual AUC - 0.5 that is lost", ge=0
    )
    feature_signal: float = define_setting(
        0.4, "fraction of a feature's usual importance that is lost", ge=0
    )
    table_truncated: float = define_setting(0.2, "fraction by which a side table shrinks", ge=0)
    table_keys: float = define_setting(
        0.5, "fraction of a side table's keys that a refresh removes", ge=0
    )
    table_values: float = define_setting(
        0.35, "fall in the correlation of a table's feature with its live values", ge=0
    )
    score_shift: float = define_setting(
        1.25, "factor by which an output's mean moves on the holdout set", ge=1
    )
    auc_regression: float = define_setting(0.01, "AUC that is lost on the holdout set", ge=0)
