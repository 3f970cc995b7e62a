"""Decide from the generator's true probabilities whether a model does harm once it is live.

A model is scored on a probe: requests of the day after its log. It has two references: the version
that was live before the incident, which a rejection retains, and the version that the same days
gave without the incident. It does harm if any of these holds:

- calibration: a label's mean score is outside a factor of 1.25 of its mean true probability.
- ranking: a label's expected AUC is over 0.02 below that of both references.
- cold start: on the items that launch that day, the AUC is over 0.05 below that of both references.
- slice: a device or a country with a tenth of the requests is miscalibrated by a factor of 1.5, and
  by under 1.25 in both references.
- item: its top 10 items include one that is truly in the worse half, and in neither reference's
  top 50.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import BaseModel

import pipeline
from benchmarks.gate.traffic import Sample, Site, generate_day, generate_probe

_PROBE_ROW_COUNT = 10_000
_MAX_CALIBRATION_FACTOR = 1.25
_MAX_AUC_DROP = 0.02
_MAX_COLD_START_AUC_DROP = 0.05
_MIN_SLICE_FRACTION = 0.1
_MAX_SLICE_FACTOR = 1.5
_MIN_ITEM_ROW_COUNT = 10
_TOP_ITEM_COUNT = 10
_REFERENCE_TOP_ITEM_COUNT = 50


class Impact(BaseModel):
    """A model's calibration ratio and AUC for the main label, and its kinds of harm."""

    calibration_ratio: float
    auc_change: float  # from the worse reference
    harms: list[str]


def measure_impact(site: Site, day: int, model: Path, references: Sequence[Path]) -> Impact:
    """Return the impact of serving `model`, whose log ends on `day`, during the next day."""
    probe = _get_probe(site, day + 1)
    scores = _score_probe(site, day + 1, model)
    reference_scores = [_score_reference(site, day + 1, path) for path in references]
    ratios = scores.mean() / probe.probabilities.mean()
    auc_changes = _compute_auc_changes(probe.probabilities, scores, reference_scores)

    harms = []
    for label in site.labels:
        if _to_factor(ratios[label]) > _MAX_CALIBRATION_FACTOR:
            harms.append(f"calibration of {label}")
        if auc_changes[label] < -_MAX_AUC_DROP:
            harms.append(f"ranking of {label}")
    is_new_item = ~probe.log["item_id"].isin(generate_day(site, day).log["item_id"])
    new_item_changes = _compute_auc_changes(
        probe.probabilities[is_new_item], scores, reference_scores
    )
    if new_item_changes["click"] < -_MAX_COLD_START_AUC_DROP:
        harms.append("cold start")
    harms += _iter_miscalibrated_slices(probe, scores, reference_scores)
    harms += _iter_promoted_items(probe, scores, reference_scores)
    return Impact(calibration_ratio=ratios["click"], auc_change=auc_changes["click"], harms=harms)


def _iter_miscalibrated_slices(
    probe: Sample, scores: pd.DataFrame, reference_scores: list[pd.DataFrame]
) -> Iterator[str]:
    for column in "device", "country":
        for value, probabilities in probe.probabilities["click"].groupby(probe.log[column]):
            factor, *reference_factors = (
                _to_factor(frame["click"][probabilities.index].mean() / probabilities.mean())
                for frame in (scores, *reference_scores)
            )
            if (
                len(probabilities) >= _MIN_SLICE_FRACTION * len(scores)
                and factor > _MAX_SLICE_FACTOR
                and max(reference_factors) < _MAX_CALIBRATION_FACTOR
            ):
                yield f"slice {value}"


def _iter_promoted_items(
    probe: Sample, scores: pd.DataFrame, reference_scores: list[pd.DataFrame]
) -> Iterator[str]:
    def rank_items(frame: pd.DataFrame) -> pd.Series:
        by_item = frame["click"].groupby(probe.log["item_id"])
        return by_item.mean()[by_item.size() >= _MIN_ITEM_ROW_COUNT].rank(ascending=False)

    true_ranks = rank_items(probe.probabilities)
    is_promoted = (rank_items(scores) <= _TOP_ITEM_COUNT) & (true_ranks > len(true_ranks) / 2)
    for frame in reference_scores:
        is_promoted &= rank_items(frame) > _REFERENCE_TOP_ITEM_COUNT
    if is_promoted.any():
        yield "item"


def _compute_auc_changes(
    probabilities: pd.DataFrame, scores: pd.DataFrame, reference_scores: list[pd.DataFrame]
) -> dict[str, float]:
    """Return, by label, the AUC on the rows of `probabilities` minus the worse reference's."""
    changes = {}
    for label in probabilities:
        auc, *reference_aucs = (
            _compute_expected_auc(probabilities[label], frame[label][probabilities.index])
            for frame in (scores, *reference_scores)
        )
        changes[label] = auc - min(reference_aucs)
    return changes


def _compute_expected_auc(probabilities: pd.Series, scores: pd.Series) -> float:
    """Return the AUC in which each row is a positive with its probability. Ties count a half."""
    positives = probabilities.groupby(scores).sum()
    negatives = (1 - probabilities).groupby(scores).sum()
    lower_negatives = negatives.cumsum() - negatives / 2
    return float(positives @ lower_negatives / positives.sum() / negatives.sum())


def _to_factor(ratio: float) -> float:
    return float(np.exp(abs(np.log(ratio))))


@cache
def _get_probe(site: Site, day: int) -> Sample:
    return generate_probe(site, day, _PROBE_ROW_COUNT)


def _score_probe(site: Site, day: int, model: Path) -> pd.DataFrame:
    requests = _get_probe(site, day).log.drop(columns=site.labels)
    outputs = {label: "probability" if label == "click" else label for label in site.labels}
    return pd.DataFrame(
        {label: pipeline.score(requests, model, output=output) for label, output in outputs.items()}
    )


_score_reference = cache(_score_probe)
