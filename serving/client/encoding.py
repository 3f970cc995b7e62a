"""Encodes a caller's raw feature values as the input tensors of a request."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pipeline.common.errors import ArtifactError, DataError, quote_value
from pipeline.config.feature_specs import CategoricalFeature, FeatureSpec, list_context_inputs
from pipeline.config.serving_schema import EXCLUDE, TOP_K, ServingSchema
from pipeline.parsing.text import to_text
from pipeline.parsing.values import as_numpy, describe_expected_value, parse_values
from serving.client.fast_path import FastEncoder, select_fast_encoder
from serving.client.messages import DTYPE_ENUMS
from serving.client.rows import ColumnValues, InputRows, create_missing_input_error
from serving.client.tensors import EncodedTensor, pack_strings

type Context = Mapping[str, Any]  # one value for each feature that all rows have in common


@dataclass(frozen=True)
class InputEncoder:
    """Encodes the values of one input."""

    name: str
    feature: FeatureSpec
    dtype: int  # a value of `DTYPE_ENUMS`
    value_shape: list[int]
    encode_fast: FastEncoder

    @classmethod
    def from_feature(cls, name: str, feature: FeatureSpec) -> Self:
        """Return an encoder for the input `name`, which parses values as `feature` specifies."""
        dtype = DTYPE_ENUMS[feature.dtype]
        return cls(name, feature, dtype, feature.shape, select_fast_encoder(feature))

    def encode_values(self, values: ColumnValues, row_offset: int | None) -> EncodedTensor:
        """Return `values` as a tensor, or raise `DataError` for the first invalid one.

        `row_offset` is the index of `values[0]` in the caller's rows, or None if the values come
        from the context. It is used only in errors.
        """
        try:
            content = self.encode_fast(values)
            if content is None:
                content = self._encode_with_parser(values, row_offset)
        except UnicodeError as error:
            raise DataError(
                f"column '{self.name}' has a string that is not valid Unicode", column=self.name
            ) from error
        return EncodedTensor(self.dtype, len(values), content, self.value_shape)

    def _encode_with_parser(self, values: ColumnValues, row_offset: int | None) -> bytes:
        """Return the `tensor_content` of `values`, parsed exactly as in training."""
        parsed, is_invalid = parse_values(to_text(values), self.feature)
        if is_invalid.any():
            index = int(np.argmax(is_invalid))
            value = values[index].tolist() if isinstance(values, np.ndarray) else values[index]
            row_number = None if row_offset is None else row_offset + index + 1
            location = "the context" if row_number is None else f"row {row_number}"
            raise DataError(
                f"{location}, column '{self.name}': "
                f"{quote_value(value)} is not {describe_expected_value(self.feature)}",
                column=self.name,
                line=row_number,
            )
        if self.dtype != DTYPE_ENUMS["string"]:
            return as_numpy(parsed).tobytes()
        strings = parsed.to_pylist()
        return pack_strings(strings, "".join(strings))


@dataclass(frozen=True)
class RequestEncoder:
    """Encodes the inputs of each signature, for the model versions that have `schema`."""

    schema: ServingSchema
    input_encoders: dict[str, InputEncoder]
    context_inputs: frozenset[str]  # which `rank` takes once; empty if there is no `rank`
    optional_inputs: frozenset[str]
    exclude_encoder: InputEncoder | None  # None if there is no `top` signature

    @classmethod
    def from_schema(cls, schema: ServingSchema) -> Self:
        """Return an encoder for requests to a model with `schema`."""
        exclude_encoder = None
        if schema.catalogue is not None:
            item_id = schema.columns[schema.catalogue]
            if item_id.dtype != "string":  # `exclude` takes strings even for an index feature
                item_id = CategoricalFeature(whole_numbers=True)
            exclude_encoder = InputEncoder.from_feature(EXCLUDE, item_id)
        return cls(
            schema=schema,
            input_encoders={
                name: InputEncoder.from_feature(name, feature)
                for name, feature in schema.columns.items()
            },
            context_inputs=frozenset(list_context_inputs(schema.columns)),
            optional_inputs=frozenset(schema.optional),
            exclude_encoder=exclude_encoder,
        )

    def can_use_rank(self, context: Context, rows: InputRows, row_range: range) -> bool:
        """Return whether the rows in `row_range` can be sent to the `rank` signature.

        Each of its context inputs must be in `context`, or be optional and absent from the rows.
        """
        return bool(self.context_inputs) and all(
            name in self.optional_inputs and not rows.has_column(name, row_range)
            for name in self.context_inputs.difference(context)
        )

    def encode_rows(
        self, context: Context, rows: InputRows, row_range: range, use_rank: bool
    ) -> dict[str, EncodedTensor]:
        """Return the input tensors for the rows in `row_range`.

        Values in `context` are repeated for each row. With `use_rank`, the model's context inputs
        are instead encoded once, with shape [1].
        """
        tensors = {}
        for name, encoder in self.input_encoders.items():
            if name in context and name in rows.column_names:
                raise DataError(
                    f"'{name}' is in both the context and the candidates; remove one", column=name
                )
            if use_rank and name in self.context_inputs:
                tensors[name] = encoder.encode_values([context.get(name)], None)
            elif name in context:
                tensors[name] = encoder.encode_values([context[name]] * len(row_range), None)
            else:
                values = rows.get_column(name, row_range, name in self.optional_inputs)
                tensors[name] = encoder.encode_values(values, row_range.start)
        return tensors

    def encode_top_k_query(
        self, context: Context, k: int, excluded_ids: list[Any]
    ) -> dict[str, EncodedTensor]:
        """Return the input tensors of the `top` signature."""
        if self.exclude_encoder is None:
            raise ArtifactError(
                "the model has no catalogue to retrieve from; train it with --catalogue",
                setting="catalogue",
            )
        tensors = {
            TOP_K: EncodedTensor(DTYPE_ENUMS["int32"], 1, struct.pack("<i", k)),
            EXCLUDE: self.exclude_encoder.encode_values(excluded_ids, 0),
        }
        required_inputs = self.context_inputs - self.optional_inputs
        for name, encoder in self.input_encoders.items():
            if name == self.schema.catalogue:
                continue
            if name in required_inputs and name not in context:
                raise create_missing_input_error(name, context, "the context")
            tensors[name] = encoder.encode_values([context.get(name)], None)
        return tensors
