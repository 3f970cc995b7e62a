"""The live version, as the gate sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pipeline.datasets.feature_table import FeatureTable, compute_id_hashes
from pipeline.export.model_version import ModelVersion
from pipeline.features.vocabulary import CountTables, look_up_frequencies
from pipeline.io.prediction_writer import PredictFunction
from pipeline.validation.run_history import RunHistory


@dataclass(frozen=True)
class Baseline:
    """The version that a candidate is compared with.

    Attributes:
        version: Its files and card.
        history: Its history, as far as that applies to the candidate.
        predict: Scores logged rows with it.
        replaced_tables: Its versions of the side tables that the candidate changes, by name.
        load_value_counts: Returns the counts of its training rows' values, which may be empty.
    """

    version: ModelVersion
    history: RunHistory
    predict: PredictFunction
    replaced_tables: Mapping[str, FeatureTable]
    load_value_counts: Callable[[], CountTables] = dict

    def count_trained_rows(self, name: str, values: pa.DictionaryArray) -> np.ndarray:
        """Return the number of its training rows with each of `values` in the feature `name`."""
        table = self.load_value_counts().get(name)
        if table is None:
            return np.zeros(len(values))
        return look_up_frequencies(table, compute_id_hashes(values))
