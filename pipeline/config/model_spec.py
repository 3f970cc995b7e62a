"""The resolved schema of a model: what training, the export and the model card work from."""

from collections.abc import Mapping
from itertools import chain
from typing import Self

from pydantic import field_serializer

from pipeline.config.base_config import BaseConfig
from pipeline.config.feature_specs import FeatureSpec, NumericFeature, SequenceFeature
from pipeline.config.sections import LabelSettings
from pipeline.config.user_config import FeatureConfig, UserConfig


class ModelSpec(BaseConfig):
    """A config in which the labels, the event time and every feature are resolved.

    It serializes as a `UserConfig` that declares everything. Network sizes and training settings
    that are `None` depend on the row count, and are resolved into `Hyperparameters`.
    """

    label: str
    retired: dict[str, FeatureSpec] | None = None
    columns: dict[str, FeatureSpec]

    @classmethod
    def from_config(cls, config: UserConfig) -> Self:
        """Return the spec of a `config` that schema inference has completed."""
        features = {
            "columns": _to_specs(config.columns),
            "retired": config.retired and _to_specs(config.retired),
        }
        return cls.from_settings(config.get_explicit_settings() | features)

    @field_serializer("columns", "retired")
    def _serialize_features(
        self, features: dict[str, FeatureSpec] | None
    ) -> dict[str, FeatureConfig] | None:
        """Serialize each feature spec in the form that a config file uses."""
        if features is None:
            return None
        return {name: FeatureConfig.from_spec(feature) for name, feature in features.items()}

    @property
    def label_names(self) -> list[str]:
        """The labels in the order of the network's heads: the main label, then by name."""
        return [self.label, *sorted(self.labels.keys() - {self.label})]

    @property
    def labels_in_funnel_order(self) -> list[str]:
        """The labels, each after its parent."""
        return sorted(self.label_names, key=lambda name: len(self.get_funnel(name)))

    def get_label(self, name: str) -> LabelSettings:
        """Return the settings of the label `name`, including its resolved class values."""
        label = self.labels.get(name) or LabelSettings()
        if name == self.label:
            return label.replace(positive=self.positive, negative=self.negative)
        return label

    def get_funnel(self, name: str) -> list[str]:
        """Return the ancestors of the label `name`, from the first step on, and then `name`."""
        funnel = [name]
        while (parent := self.get_label(funnel[0]).given) and parent not in funnel:
            funnel.insert(0, parent)
        return funnel

    def get_delay_seconds(self, name: str) -> int:
        """Return the attribution window of the label `name`, measured from the impression."""
        return round(sum(self.get_label(step).delay_seconds for step in self.get_funnel(name)))

    @property
    def inputs(self) -> dict[str, FeatureSpec]:
        """The features that a caller sends: not the position, `serve_as` ones or served tables."""
        sources = (None, *(name for name, table in self.tables.items() if not table.served))
        return {
            name: feature
            for name, feature in self.columns.items()
            if feature.serve_as is None and feature.table in sources and name != self.position
        }

    @property
    def features(self) -> dict[str, FeatureSpec]:
        """All features that the network embeds: `columns` but the position, and the counters'."""
        names = chain.from_iterable(map(self.list_counter_features, self.counter_names))
        columns = {name: feature for name, feature in self.columns.items() if name != self.position}
        return columns | dict.fromkeys(names, NumericFeature())

    @property
    def counter_names(self) -> list[str]:
        """The names of the counters, sorted."""
        return sorted(self.counters or ())

    def get_counter_keys(self, name: str) -> list[str]:
        """Return the features that form a key of the counter `name`."""
        return (self.counters or {})[name].keys

    def list_counter_features(self, name: str) -> dict[str, str]:
        """Return the statistic that each feature of the counter `name` holds, by feature name."""
        statistics = ["impressions", "positives", "rate", *(["idle_days"] if self.time else [])]
        return {f"{name}.{statistic}": statistic for statistic in statistics}

    @property
    def log_features(self) -> dict[str, FeatureSpec]:
        """The features that are columns of the log, and not of a side table."""
        return {name: feature for name, feature in self.columns.items() if feature.table is None}

    @property
    def id_columns(self) -> list[str]:
        """The columns of `split_by` and `group`, which may or may not be features."""
        return list(dict.fromkeys(filter(None, [*(self.split_by or ()), self.group])))

    def get_table_features(self, table: str) -> dict[str, FeatureSpec]:
        """Return the features that the side table `table` provides."""
        return {name: feature for name, feature in self.columns.items() if feature.table == table}

    @property
    def sequence_features(self) -> dict[str, SequenceFeature]:
        """The features that are behaviour sequences."""
        return {
            name: feature
            for name, feature in self.columns.items()
            if isinstance(feature, SequenceFeature)
        }

    @property
    def catalogue_key(self) -> str | None:
        """The item id feature that `top` retrieves, if the model has a catalogue."""
        return self.tables[self.catalogue].key_feature if self.catalogue else None

    def drop_table_files(self) -> Self:
        """Return a copy without `tables.*.files`, for storage: a URL may contain credentials."""
        tables = {name: table.replace(files=[]) for name, table in self.tables.items()}
        return self.replace(tables=tables)


def _to_specs(features: Mapping[str, FeatureConfig]) -> dict[str, FeatureSpec]:
    return {name: feature.to_spec() for name, feature in features.items()}
