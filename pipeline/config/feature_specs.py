"""One resolved spec class for each feature type. The `kind` key selects the class."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import Field, model_validator

from pipeline.config.section import Section

DEFAULT_SEPARATOR = "|"


class BaseFeature(Section):
    """The keys that every feature type has. `FeatureConfig` documents each key."""

    dtype: ClassVar[str]  # of the tensor that a caller sends
    missing_value: ClassVar[float | str]  # what a caller sends for a missing value

    kind: str
    context: bool | None = None  # None: a catalogue that is added later makes it context
    serve_as: str | int | float | None = None
    optional: bool | None = None
    table: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_null_keys(cls, settings: Any) -> Any:
        """A model card lists the keys of every feature type, with null for those not in use."""
        if not isinstance(settings, Mapping):
            return settings
        return {key: value for key, value in settings.items() if value is not None}

    @property
    def shape(self) -> list[int]:
        """The shape of one example's value: `[]` for a scalar."""
        return []

    def describe_type(self) -> str:
        """Return the type and its main options for display, such as `index, size 3, context`."""
        details = [
            self.kind,
            *self._list_type_options(),
            self.context and "context",
            self.optional and "optional",
            self.table and f"from {self.table}",
            self.serve_as is not None and f"served as {self.serve_as!r}",
        ]
        return ", ".join(str(detail) for detail in details if detail)

    def _list_type_options(self) -> list[object]:
        """Return the descriptions of this type's options. Falsy entries are not shown."""
        return []


class NumericFeature(BaseFeature):
    """A real number."""

    dtype = "float32"
    missing_value = math.nan

    kind: Literal["numeric"] = "numeric"
    unit: str | None = None
    decimal: Literal[".", ","] | None = None


class IndexFeature(BaseFeature):
    """A category that is already encoded as an integer in `range(size)`."""

    dtype = "int64"
    missing_value = -1

    kind: Literal["index"] = "index"
    size: int

    def _list_type_options(self) -> list[object]:
        return [f"size {self.size}"]


class TimeFeature(BaseFeature):
    """A timestamp, which callers send as Unix seconds."""

    dtype = "int64"
    missing_value = -1

    kind: Literal["time"] = "time"
    date_format: str | None = None


class VectorFeature(BaseFeature):
    """A dense vector of `size` floats, such as a pretrained embedding."""

    dtype = "float32"
    missing_value = math.nan

    kind: Literal["vector"] = "vector"
    size: int

    @property
    def shape(self) -> list[int]:
        return [self.size]

    def _list_type_options(self) -> list[object]:
        return [f"size {self.size}"]


class StringFeature(BaseFeature):
    """The base of the feature types that callers send as one string per example."""

    dtype = "string"
    missing_value = ""

    whole_numbers: bool = False
    saved_as_decimals: bool = False


class CategoricalFeature(StringFeature):
    """One id or category, looked up in a vocabulary by its fingerprint."""

    kind: Literal["hashed"] = "hashed"
    padded: bool | None = None  # None: a later log with padded values turns it on


class ListFeature(StringFeature):
    """The base of the feature types whose string holds items joined by `separator`."""

    separator: str = DEFAULT_SEPARATOR
    bracketed: bool = False
    padding_value: str | None = None  # None: a later log with padded lists sets it


class MultiValuedFeature(ListFeature):
    """An unordered bag of ids, or of indices in `range(size)` if `size` is set."""

    kind: Literal["multi"] = "multi"
    size: int | None = None
    weighted: bool = False

    def _list_type_options(self) -> list[object]:
        size = self.size and f"size {self.size}"
        return [size, f"split at {self.separator!r}", self.weighted and "weighted"]


class SequenceFeature(ListFeature):
    """A behaviour sequence: earlier values of the categorical feature `of`, oldest first."""

    # The list parsers read these two options of a multi-valued feature. A sequence has neither.
    size: ClassVar[None] = None
    weighted: ClassVar[bool] = False

    kind: Literal["history"] = "history"
    of: str

    def _list_type_options(self) -> list[object]:
        return [f"of {self.of}", f"split at {self.separator!r}"]


type ListFeatureSpec = MultiValuedFeature | SequenceFeature
type FeatureSpec = Annotated[
    NumericFeature
    | IndexFeature
    | CategoricalFeature
    | TimeFeature
    | MultiValuedFeature
    | SequenceFeature
    | VectorFeature,
    Field(discriminator="kind"),
]

# The spec class for each value of `kind`.
FEATURE_TYPES: dict[str, type[FeatureSpec]] = {
    spec_class.model_fields["kind"].default: spec_class
    for spec_class in get_args(get_args(FeatureSpec.__value__)[0])
}


def list_context_inputs(inputs: Mapping[str, FeatureSpec]) -> list[str]:
    """Return the `inputs` that the `rank` signature takes once per request.

    The list is empty, and the export has no `rank`, unless some but not all inputs are context.
    """
    context = [name for name, feature in inputs.items() if feature.context]
    return context if len(context) < len(inputs) else []
