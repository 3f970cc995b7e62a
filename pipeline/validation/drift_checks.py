"""Run the gate's checks that need no labels on the rows of `evaluate`."""

import numpy as np
import pyarrow as pa

from pipeline.common.checks import CheckResult
from pipeline.config.feature_specs import NumericFeature
from pipeline.config.model_card import ModelCard
from pipeline.config.outputs import PROBABILITY_OUTPUT
from pipeline.config.sections import ValidationSettings
from pipeline.evaluation.drift import Drift
from pipeline.io.prediction_writer import PredictFunction
from pipeline.validation.feature_checks import (
    Summaries,
    check_numeric_shift,
    check_summaries,
    compare_list_lengths,
    get_recorded_summary,
    summarize_feature,
)


def summarize_features(rows: pa.RecordBatch, card: ModelCard) -> Summaries:
    """Return the summary of each feature of `card` that the parsed `rows` have."""
    return {
        name: summarize_feature([rows[name]], feature)
        for name, feature in card.config.features.items()
        if name in rows.schema.names
    }


def check_features(
    rows: pa.RecordBatch,
    summaries: Summaries,
    card: ModelCard,
    predict: PredictFunction,
    settings: ValidationSettings,
) -> list[CheckResult]:
    """Compare `rows`, which have `summaries`, with the training rows of the model `predict`."""
    # The counters change daily, and no caller sends them.
    summaries = {name: summaries[name] for name in card.config.columns if name in summaries}
    results = list(check_summaries(summaries, [], card, settings))
    expected_numbers = {
        name: summary
        for name, feature in card.config.inputs.items()
        if isinstance(feature, NumericFeature) and name in summaries
        if (summary := card.columns[name].summary)
    }

    def compute_mean_score(batch: pa.RecordBatch) -> float:
        return float(np.mean(predict(batch)[PROBABILITY_OUTPUT]))

    if expected_numbers:
        results.append(check_numeric_shift(rows, expected_numbers, compute_mean_score, settings))
    return results


def add_list_lengths(
    drifts: dict[str, Drift], summaries: Summaries, card: ModelCard, settings: ValidationSettings
) -> dict[str, Drift]:
    """Return `drifts` with each list's mean length, flagged if it changed in either direction."""
    completed = {}
    for name, drift in drifts.items():
        summary, expected = summaries[name], get_recorded_summary(card, name)
        results = (
            compare_list_lengths(name, summary, expected, settings),
            compare_list_lengths(name, expected, summary, settings),
        )
        has_changed = any(result and not result.passed for result in results)
        completed[name] = drift.model_copy(
            update={
                "list_length": summary.list_length,
                "list_length_in_training": expected.list_length,
                "flags": [*drift.flags, "length"] if has_changed else drift.flags,
            }
        )
    return completed
