"""Feed an export's graph the lookups of a large batch, computed once for each distinct value.

The graph transforms every row's values, which takes as long as the network. A batch's dictionaries
are many times shorter, and `FeatureSpace` runs the same ops on them. A session skips the ops that
compute a tensor which it is fed.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import pyarrow as pa

from pipeline.features.base import FeatureSlot
from pipeline.features.feature_space import FeatureSpace
from pipeline.features.lookups import InterpolatedLookup, Lookup, OneHotLookup
from pipeline.io.batches import expand_to_rows

LOOKUP_TENSORS_KEY = "lookups"  # in the defaults of the schema signature, since format 3


@dataclass(frozen=True)
class LookupTensors:
    """The names of the tensors `[B, F]` of one lookup in `serving_default`, and its F features."""

    features: Sequence[str]
    tensors: Sequence[str]


def serialize_lookup_tensors(lookups: Mapping[tuple[FeatureSlot, ...], Lookup]) -> str:
    """Return JSON that names the tensors of the one-hot and interpolated graph `lookups`."""
    return json.dumps(
        [
            asdict(LookupTensors([slot.name for slot in slots], [field.name for field in lookup]))
            for slots, lookup in lookups.items()
            if isinstance(lookup, OneHotLookup | InterpolatedLookup)
        ]
    )


def parse_lookup_tensors(text: bytes) -> list[LookupTensors]:
    """Invert `serialize_lookup_tensors`."""
    return [LookupTensors(**record) for record in json.loads(text)]


def compute_lookup_feeds(
    batch: pa.RecordBatch, lookup_tensors: Sequence[LookupTensors], feature_space: FeatureSpace
) -> dict[str, np.ndarray]:
    """Return the value `[B, F]` of each of `lookup_tensors` for the parsed `batch`, by name."""
    names = [name for group in lookup_tensors for name in group.features]
    distinct_lookups = feature_space.transform_distinct_values(batch.select(names))
    feeds = {}
    for group in lookup_tensors:
        for field_index, tensor_name in enumerate(group.tensors):
            columns = [
                expand_to_rows(distinct_lookups[name][field_index][:, 0], batch[name])
                for name in group.features
            ]
            feeds[tensor_name] = np.stack(columns, axis=1)
    return feeds
