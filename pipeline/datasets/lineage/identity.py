"""The hashes that identify a row, whatever its labels, its file and the side tables.

Training state stores these hashes, so the functions must keep returning the same values.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.groups import get_id_features
from pipeline.datasets.hourly_statistics import NO_TIME
from pipeline.datasets.row_hashes import combine_hashes, compute_value_bits
from pipeline.io.batches import (
    ID_HASH_COLUMN,
    IDENTITY_COLUMN,
    SIGNATURE_COLUMN,
    WEIGHT_COLUMN,
    expand_to_rows,
    set_column,
)

_SIGNATURE_BITS = 64


class IdentitySchema(BaseModel, frozen=True):
    """The columns that identify the rows of a run. The field names are stored.

    A row has two hashes. Its *identity* covers all `columns`. In its *signature* each column has
    separate bits, so the row can still be recognized after a column has been dropped.

    Attributes:
        columns: Each feature of the log with its type, and the reserved columns of the weight and
            of the request or session ids, with the names of their source columns.
        time: The name of the event-time column, if there is one.
    """

    columns: tuple[tuple[str, str], ...]
    time: str | None

    @classmethod
    def from_spec(cls, spec: ModelSpec) -> Self:
        """Return the schema of the parsed rows of `spec`."""
        types: dict[str, str] = {name: feature.kind for name, feature in spec.log_features.items()}
        if spec.weight:
            types[WEIGHT_COLUMN] = spec.weight
        if id_features := get_id_features(spec):
            types[ID_HASH_COLUMN] = json.dumps(sorted(id_features))
        return cls(columns=tuple(sorted(types.items())), time=spec.time or None)

    def add_hashes(
        self, batch: pa.RecordBatch, dictionary_bits: Mapping[str, np.ndarray]
    ) -> pa.RecordBatch:
        """Return the parsed `batch` with `IDENTITY_COLUMN` and `SIGNATURE_COLUMN`.

        `dictionary_bits` is `compute_dictionary_bits` of its features.
        """
        identities, signatures = self.compute_hashes(batch, self, dictionary_bits)
        batch = set_column(batch, IDENTITY_COLUMN, identities)
        return set_column(batch, SIGNATURE_COLUMN, signatures)

    def compute_hashes(
        self,
        batch: pa.RecordBatch,
        current: IdentitySchema,
        dictionary_bits: Mapping[str, np.ndarray],
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the identities and signatures `[B]` of `batch`, whose schema is `current`."""
        identities, signatures = np.zeros((2, len(batch)), np.uint64)
        for index, (name, column_type) in enumerate(self.columns):
            if (name, column_type) not in current.columns:
                continue
            if name in dictionary_bits:
                hashes = expand_to_rows(_hash_values(name, dictionary_bits[name]), batch[name])
            else:
                hashes = _hash_values(name, compute_value_bits(batch[name]))
            identities += hashes
            signatures ^= hashes & self._get_signature_mask(index)
        return identities, signatures

    def can_match(self, current: IdentitySchema) -> bool:
        """Return whether rows of `current` have anything in common with rows of this schema."""
        return bool(self._get_shared_mask(current))

    def get_shared_times(self, times: np.ndarray, current: IdentitySchema) -> np.ndarray:
        """Return the event `times`, or `NO_TIME` if `current` has another time column."""
        return times if self.time == current.time else np.full(len(times), NO_TIME)

    def compute_keys(
        self,
        identities: np.ndarray,
        signatures: np.ndarray,
        times: np.ndarray,
        current: IdentitySchema,
    ) -> np.ndarray:
        """Return the uniform uint64 keys on which rows of this schema and of `current` are joined.

        `identities` and `signatures` are those of this schema's `compute_hashes`.
        """
        has_all_columns = set(self.columns) <= set(current.columns)
        hashes = identities if has_all_columns else signatures & self._get_shared_mask(current)
        times = self.get_shared_times(times, current)
        return combine_hashes(hashes, np.uint64(0), np.ascontiguousarray(times), np.uint64(0))

    def _get_signature_mask(self, index: int) -> np.uint64:
        """Return the bits of column `index`. With over 64 columns, several share a bit."""
        bits = range(index % _SIGNATURE_BITS, _SIGNATURE_BITS, len(self.columns))
        return np.uint64(sum(1 << bit for bit in bits))

    def _get_shared_mask(self, current: IdentitySchema) -> np.uint64:
        """Return the bits of a signature that depend only on columns that `current` has."""
        mask = ~np.uint64(0)
        for index, column in enumerate(self.columns):
            if column not in current.columns:
                mask &= ~self._get_signature_mask(index)
        return mask


def _hash_values(name: str, value_bits: np.ndarray) -> np.ndarray:
    """Return a hash of the column `name` and each of `value_bits`, with every bit uniform."""
    salt = np.uint64(int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]))
    hashes = combine_hashes(value_bits.view(np.uint64), salt, salt)
    hashes ^= hashes >> np.uint64(32)
    return hashes
