import numpy as np
import pytest

from benchmarks.positions import LogShape, generate_log
from pipeline.training.position_weights import fit_position_effects

SLOTS = np.arange(1, 11)
TRUE_EFFECTS = -np.log(SLOTS)


def fit_slot_effects(log, previous_effects=None):
    """Return the effect of every bucket. That of slot k is bucket k + 1."""
    items = log["item_id"].str[1:].astype(int).to_numpy()[:, None]
    labels = log["click"].to_numpy(float)
    return fit_position_effects(
        log["slot"].to_numpy() + 1, items, labels, np.ones(len(log)), previous_effects
    )


def compute_slope(effects):
    """Return the slope of `effects` `[10]` on the true ones."""
    return np.polyfit(TRUE_EFFECTS, effects, 1)[0]


def compute_standard_error(log):
    """Return that of the slope, from the variance of the true effect within an item."""
    effects = -np.log(log["slot"])
    deviations = effects - effects.groupby(log["item_id"]).transform("mean")
    rates = log.groupby("slot")["click"].transform("mean")
    return (rates * (1 - rates) * deviations**2).sum() ** -0.5


@pytest.mark.parametrize("item_count", [100, 4000])
def test_the_effects_exclude_the_quality_of_the_items_that_are_shown_first(item_count):
    log, _ = generate_log(LogShape(4000, item_count), seed=0)
    tolerance = 3 * compute_standard_error(log)
    rates = log.groupby("slot")["click"].mean()
    assert compute_slope(np.log(rates / (1 - rates))) > 1 + tolerance
    assert compute_slope(fit_slot_effects(log)[SLOTS + 1]) == pytest.approx(1, abs=tolerance)


def test_a_few_rows_change_the_previous_effects_by_less_than_their_sampling_error():
    log, _ = generate_log(LogShape(50), seed=0)
    previous_effects = np.zeros_like(fit_slot_effects(log))
    previous_effects[SLOTS + 1] = TRUE_EFFECTS
    effects = fit_slot_effects(log, previous_effects)[SLOTS + 1]
    assert compute_slope(effects) == pytest.approx(1, abs=compute_standard_error(log) / 10)
