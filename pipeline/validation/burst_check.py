"""The check for a burst of positives on one id, such as click fraud on an item."""

import math
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from pipeline.common.checks import Check, CheckResult
from pipeline.common.errors import quote_value
from pipeline.config.outputs import PROBABILITY_OUTPUT
from pipeline.config.sections import ValidationSettings
from pipeline.io.batches import collect_weighted_labels
from pipeline.io.prediction_writer import PredictFunction
from pipeline.validation.results import compare_with_threshold

_MIN_POSITIVES = 20
_MAX_SUSPECTS = 20  # for each feature
_SCORED_ROWS_PER_SUSPECT = 30
_Z_SCORE = 3.1  # 1 in 1,000 for an id whose true factor equals the threshold
_PRIOR_PRECISION = 1  # of the log odds of an id that the baseline has never seen


def check_click_burst(
    name: str,
    rows: pa.RecordBatch,
    predict_baseline: PredictFunction,
    count_trained_rows: Callable[[pa.DictionaryArray], np.ndarray],
    baseline_rate: float,
    settings: ValidationSettings,
) -> CheckResult | None:
    """Find the value of the feature `name` whose odds in `rows` most exceed the baseline's.

    Args:
        count_trained_rows: Returns the baseline's number of training rows for each given value.
            The fewer it had, the less its prediction counts as evidence.
        baseline_rate: The baseline's mean prediction, so that a shift of the whole log is no burst.
    """
    codes, labels = rows[name].indices.to_numpy(), collect_weighted_labels([rows])
    positives, negatives = np.bincount(codes, labels.labels), np.bincount(codes, ~labels.labels)
    # Half a row of each class keeps the log odds finite.
    class_weights = [labels.weights[labels.labels == label].mean() for label in (True, False)]
    log_odds = np.log((positives + 0.5) * class_weights[0] / ((negatives + 0.5) * class_weights[1]))
    variances = 1 / (positives + 0.5) + 1 / (negatives + 0.5)
    overall_log_odds = _compute_log_odds(labels.positive_rate)
    z_scores = (log_odds - overall_log_odds) / np.sqrt(variances) * (positives >= _MIN_POSITIVES)
    suspects = [code for code in np.argsort(-z_scores)[:_MAX_SUSPECTS] if z_scores[code] > _Z_SCORE]
    if not suspects:
        return None

    rng = np.random.default_rng(0)
    samples = [
        rng.choice(np.flatnonzero(codes == code), _SCORED_ROWS_PER_SUSPECT) for code in suspects
    ]
    scores = predict_baseline(rows.take(np.concatenate(samples)))[PROBABILITY_OUTPUT]
    expected_rates = scores.astype(np.float64).reshape(len(suspects), -1).mean(axis=1)
    values = pa.DictionaryArray.from_arrays(np.array(suspects), rows[name].dictionary)
    precisions = count_trained_rows(values) * expected_rates * (1 - expected_rates)
    overall_shift = max(0, overall_log_odds - _compute_log_odds(baseline_rate))
    bounds = log_odds[suspects] - _compute_log_odds(expected_rates) - overall_shift
    bounds = (bounds - _Z_SCORE * np.sqrt(variances[suspects])).clip(0)
    # The baseline's error is independent of a real change, so the two add in quadrature.
    bounds = np.sqrt((bounds**2 - _Z_SCORE**2 / (_PRIOR_PRECISION + precisions)).clip(0))
    index = int(bounds.argmax())
    code = suspects[index]
    message = (
        f"where {quote_value(name)} is {quote_value(values[index].as_py())}, "
        f"{positives[code]:,.0f} of {positives[code] + negatives[code]:,.0f} sampled rows are "
        f"positive (expected rate: {expected_rates[index]:.2%})"
    )
    factor = math.exp(bounds[index])
    return compare_with_threshold(Check.CLICK_BURST, factor, settings, message, name)


def _compute_log_odds[Rate: (float, np.ndarray)](rate: Rate) -> Rate:
    rate = np.clip(rate, 1e-9, 1 - 1e-9)
    return np.log(rate / (1 - rate))
