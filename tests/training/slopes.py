"""Train without a calibration slope, to test the weights alone."""

from pipeline.training import fitting
from pipeline.training.calibration_slope import combine_slopes


def disable_slopes(monkeypatch):
    monkeypatch.setattr(
        fitting, "estimate_slopes", lambda dataset, *_: combine_slopes(dataset.splits.spec)
    )
