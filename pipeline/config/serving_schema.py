"""What a client needs in order to encode a request. The export's metadata carries it as JSON."""

from typing import Any, Self

from pydantic import BaseModel, computed_field, model_validator

from pipeline.config.feature_specs import FeatureSpec, ListFeature
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import PROBABILITY_OUTPUT, SCORE_OUTPUT, list_output_names
from pipeline.config.sections import DataSettings

# Signature names.
SERVING_DEFAULT, RANK, TOP = "serving_default", "rank", "top"
# The two inputs and the output that only `top` has.
TOP_K, EXCLUDE, IDS = "top_k", "exclude", "ids"
# A signature with no inputs or outputs, whose default value "json" is the `ServingSchema`.
COLUMNS_SIGNATURE = "__columns"

# Incremented only by a change that released clients could not handle.
CONTRACT_FORMAT = 1


class ServingSchema(BaseModel):
    """The inputs and outputs of an export, and how its training files were read."""

    format: int = CONTRACT_FORMAT
    columns: dict[str, FeatureSpec]  # the inputs
    data: DataSettings
    label: str | None = None  # the entry of `data.names` that an unlabelled file may lack
    outputs: list[str] = [PROBABILITY_OUTPUT]  # each signature returns them all, as float32 [B]
    catalogue: str | None = None  # the item id input, if there is a `top` signature
    retired: dict[str, FeatureSpec] = {}  # inputs that the signatures accept and ignore

    @classmethod
    def from_spec(cls, spec: ModelSpec) -> Self:
        """Return the schema of a model that is exported with `spec`."""
        return cls(
            columns=_drop_padding_values(spec.inputs),
            retired=_drop_padding_values(spec.retired or {}),
            data=spec.data,
            label=spec.label,
            outputs=list_output_names(spec),
            catalogue=spec.catalogue_key,
        )

    @model_validator(mode="before")
    @classmethod
    def _merge_added_columns(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Exports of version 0.2.0 store their optional inputs under the separate key "added"."""
        added = {name: keys | {"optional": True} for name, keys in stored.get("added", {}).items()}
        return stored | {"columns": stored["columns"] | added}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def optional(self) -> list[str]:
        """The inputs that a gRPC caller may omit."""
        return [name for name, feature in self.columns.items() if feature.optional]

    @property
    def ranking_output(self) -> str:
        """The output by which `top` sorts its results."""
        return SCORE_OUTPUT if SCORE_OUTPUT in self.outputs else PROBABILITY_OUTPUT

    def to_json(self) -> str:
        """Return the JSON that the `__columns` signature stores."""
        return self.model_dump_json(exclude_none=True)


def _drop_padding_values(features: dict[str, FeatureSpec]) -> dict[str, FeatureSpec]:
    """Return `features` without `padding_value`, which only the graph uses."""
    return {
        name: feature.replace(padding_value=None) if isinstance(feature, ListFeature) else feature
        for name, feature in features.items()
    }
