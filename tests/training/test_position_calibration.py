import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit

from pipeline.common.runtime import tf
from pipeline.config.model_card import HeadCalibration
from pipeline.evaluation.logged_positions import apply_logged_positions
from pipeline.features.positions import BUCKET_STARTS, assign_position_buckets
from pipeline.models.heads import compute_served_outputs
from pipeline.training.position_calibration import fit_position_averages
from tests.specs import build_spec

FUNNEL_SPEC = build_spec(
    {
        "position": "slot",
        "columns": {"slot": {"kind": "numeric"}, "item": {"kind": "hashed"}},
        "labels": {"buy": {"given": "click"}, "value": {"given": "buy", "kind": "amount"}},
    }
)


def build_rows(positions):
    return pa.record_batch({"slot": pa.array(positions).dictionary_encode()})


@pytest.mark.parametrize(
    ("positions", "expected_starts"),
    [
        ([0.0, 31.0, 47.0, 48.0, 1e9, np.nan], [0, 31, 32, 48, 3072, None]),
        ([3, -1], [3, None]),
        (["7", "7.0", "", "top"], [7, 7, None, None]),
    ],
)
def test_each_feature_type_maps_a_position_to_its_bucket(positions, expected_starts):
    buckets = assign_position_buckets(build_rows(positions), "slot")
    assert [BUCKET_STARTS[bucket] for bucket in buckets] == expected_starts


@pytest.mark.parametrize("seed", range(3))
def test_a_funnel_is_served_with_its_logged_means_and_can_be_converted_back(seed):
    rng, names = np.random.default_rng(seed), FUNNEL_SPEC.label_names
    item_logits, weights = rng.normal(-1, 1, (3, 300)), rng.random(300)
    positions = np.digitize(-item_logits[0] + rng.normal(size=300), [0, 1, 2])
    rows = build_rows(positions)
    buckets = assign_position_buckets(rows, "slot")
    position_weights = rng.normal(size=(len(BUCKET_STARTS), 3))
    logged_logits = item_logits + position_weights[buckets].T
    head = HeadCalibration(slope=0.8, slope_standard_error=0, intercept=0.3)
    calibration = fit_position_averages(
        FUNNEL_SPEC,
        dict.fromkeys(names, head),
        position_weights,
        dict(zip(names, logged_logits, strict=True)),
        buckets,
        weights,
    )
    logits = dict(zip(names, tf.constant(item_logits, tf.float32), strict=True))
    outputs = compute_served_outputs(FUNNEL_SPEC, logits, calibration, None)
    served = {name: values.numpy() for name, values in outputs.items()}

    click, buy, value = 0.8 * logged_logits + 0.3
    expected = {"probability": expit(click), "buy": expit(click) * expit(buy)}
    expected["value"] = expected["buy"] * np.exp(value)
    logged = apply_logged_positions(served, rows, FUNNEL_SPEC, calibration)
    for name, values in expected.items():
        assert served[name] @ weights == pytest.approx(values @ weights, rel=1e-5)
        np.testing.assert_allclose(logged[name], values, rtol=1e-4)
    np.testing.assert_allclose(served["click"] * served["buy_given_click"], served["buy"], 1e-5)

    # Each row's average is over the positions of all rows.
    shifted_logits = 0.8 * item_logits[0] + 0.3 + calibration["click"].position_average.shift
    probabilities = expit(shifted_logits[:, None] + 0.8 * position_weights[buckets, 0])
    expected_means = np.average(probabilities, axis=1, weights=weights)
    np.testing.assert_allclose(served["probability"], expected_means, rtol=1e-5)
