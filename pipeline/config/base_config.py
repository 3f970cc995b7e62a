"""The top-level keys that `UserConfig` and `ModelSpec` have in common."""

from collections.abc import Mapping
from typing import Self

from pydantic import model_validator

from pipeline.config.section import Section, define_setting
from pipeline.config.sections import (
    CounterSettings,
    DataSettings,
    LabelSettings,
    LabelValue,
    ModelSettings,
    ScoreSettings,
    TableSettings,
    TrainingSettings,
    ValidationSettings,
)


class BaseConfig(Section):
    """Each subclass gives `retired` and `columns` its type of feature description."""

    label: str | None = define_setting(
        None, "the binary column to predict; with several labels, the main one"
    )
    positive: LabelValue | None = define_setting(
        None, 'the label value of the positive class, or a threshold such as `">0"`'
    )
    negative: LabelValue | None = define_setting(None, "the label value of the negative class")
    ignore: list[str] = define_setting([], "columns that are not features")
    known_at_request: list[str] | None = define_setting(
        None, "features that are not tested for label leakage; retrains inherit the list"
    )
    time: str | None = define_setting(
        None, 'the event-time column; default: inferred. `""` means none'
    )
    time_format: str | None = define_setting(None, "the `date_format` of `time`")
    group: str | None = define_setting(
        None, 'the id to compute GAUC and NDCG by; default: the last of `split_by`. `""` means none'
    )
    split_by: list[str] | None = define_setting(
        None, "the ids whose rows no split divides, coarsest first; default: inferred"
    )
    position: str | None = define_setting(
        None, 'the column with each row\'s display position; default: inferred. `""` means none'
    )
    weight: str | None = define_setting(None, "the column of example weights; never a feature")
    negative_keep_rate: float = define_setting(
        1, "the fraction of negatives that remain after down-sampling", gt=0, le=1
    )
    catalogue: str | None = define_setting(None, "the side table that `top` retrieves items from")
    rest_callers: bool | None = define_setting(
        None, "reject a model with a new input, because REST callers cannot omit one"
    )
    retired: Mapping[str, Section] | None = None
    counters: dict[str, CounterSettings] | None = define_setting(
        None, "the counters, by name; default: chosen from the log. `{}` means none"
    )
    labels: dict[str, LabelSettings] = {}
    score: ScoreSettings | None = None
    tables: dict[str, TableSettings] = {}
    data: DataSettings = DataSettings()
    columns: Mapping[str, Section] = {}
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = TrainingSettings()
    validation: ValidationSettings = ValidationSettings()

    @model_validator(mode="after")
    def _check_column_roles(self) -> Self:
        """Reject a feature that is also ignored, a label or the weight."""
        for name in self.columns:
            if name in self.ignore:
                raise ValueError(f"'{name}' is both under [columns] and in ignore; remove one")
            if name in (self.label, self.weight, *self.labels):
                raise ValueError(f"'{name}' is the label or the weight; remove it from [columns]")
        return self
