"""What the user wrote in the config file and the flags. `None` means "infer from the data"."""

from typing import Literal, Self

from pydantic import model_validator

from pipeline.config.base_config import BaseConfig
from pipeline.config.feature_specs import FEATURE_TYPES, FeatureSpec
from pipeline.config.limits import MAX_INDEX_SIZE, MAX_LIST_LENGTH
from pipeline.config.section import Section, define_setting


class FeatureConfig(Section):
    """`[columns.NAME]`: a partial description of one feature, which schema inference completes."""

    kind: str | None = define_setting(None, "the feature type; default: inferred")
    context: bool | None = define_setting(
        None, "the feature has one value for all candidates of a request"
    )
    serve_as: str | int | float | None = define_setting(
        None, "train on the logged values, and serve with this constant"
    )
    size: int | None = define_setting(
        None, "the number of distinct indices, or the length of a vector", gt=0, le=MAX_INDEX_SIZE
    )
    of: str | None = define_setting(None, "the feature whose earlier values a sequence holds")
    separator: str | None = define_setting(None, "the delimiter between list items", min_length=1)
    weighted: bool | None = define_setting(None, "list items have weights, as in `sport:0.7`")
    bracketed: bool | None = define_setting(None, "lists are written as `[5,9,11]` or `['a', 'b']`")
    padding_value: str | None = define_setting(
        None, 'the item that fills short lists, such as `"0"`, which is ignored; `""` means none'
    )
    whole_numbers: bool | None = define_setting(
        None, "readers and the client normalize the id `7.0` to `7`"
    )
    saved_as_decimals: bool | None = define_setting(
        None, "the log writes the id `7` as `7.0`, so the export accepts both"
    )
    padded: bool | None = define_setting(
        None, "the log has whitespace around ids, so the export trims it"
    )
    unit: str | None = define_setting(
        None, "a prefix or suffix of each number, such as `$` or `ms`"
    )
    decimal: Literal[".", ","] | None = define_setting(
        None, "the decimal separator of numbers with a unit"
    )
    date_format: str | None = define_setting(
        None, "the format of ambiguous dates, such as `%d/%m/%Y`"
    )
    optional: bool | None = define_setting(
        None, "gRPC callers may omit the input; set when a retrain adds it"
    )
    table: str | None = define_setting(None, "the side table that provides it; always inferred")

    @model_validator(mode="after")
    def _check_keys_match_kind(self) -> Self:
        """Reject an unknown `kind`, and any key or value that the `kind` does not support."""
        if self.kind not in (None, *FEATURE_TYPES):
            raise ValueError(f"kind must be {' or '.join(map(repr, FEATURE_TYPES))}")
        for key, value in self:
            if value is None:
                continue
            kinds = [kind for kind, spec in FEATURE_TYPES.items() if key in spec.model_fields]
            if len(kinds) < len(FEATURE_TYPES) and self.kind not in kinds:
                raise ValueError(f"'{key}' requires kind = {' or '.join(map(repr, kinds))}")
        if self.kind == "vector" and (self.size or 0) > MAX_LIST_LENGTH:
            raise ValueError(f"the size of a vector must be at most {MAX_LIST_LENGTH:,}")
        if self.kind == "index" and self.size is None:
            raise ValueError("kind = 'index' requires size, such as 3 for the values 0, 1 and 2")
        return self

    @classmethod
    def from_spec(cls, feature: FeatureSpec) -> Self:
        """Return the config that declares exactly `feature`."""
        return cls.from_settings(feature.model_dump(exclude_none=True))

    def to_spec(self) -> FeatureSpec:
        """Return the spec of a completed config. Without `kind`, the feature is categorical."""
        spec_class = FEATURE_TYPES[self.kind or "hashed"]
        return spec_class.from_settings(self.model_dump(exclude_none=True))


class UserConfig(BaseConfig):
    """The config of one run, before schema inference turns it into a `ModelSpec`."""

    retired: dict[str, FeatureConfig] | None = define_setting(
        None, "removed inputs that the export still accepts and ignores"
    )
    columns: dict[str, FeatureConfig] = {}

    def protect_list_columns(self) -> Self:
        """Return a copy whose `data.as_written` has every column that may hold a list like `5,9`.

        The CSV reader would otherwise parse such a list as a number with a decimal comma.
        """
        list_columns = [
            name
            for name, feature in self.columns.items()
            if feature.kind in ("multi", "history")
            and feature.separator in (None, ",")
            and not feature.bracketed
        ]
        return self.replace(data=self.data.add_as_written(list_columns))
