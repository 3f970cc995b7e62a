"""Evaluate a published version on new rows: overall, by slice, against another, and for drift."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from pipeline.common.cluster import Cluster
from pipeline.common.errors import ConfigError, DataError
from pipeline.common.filesystem import require_local_path
from pipeline.common.temp_directories import create_temp_directory
from pipeline.config.feature_specs import FeatureSpec, TimeFeature
from pipeline.config.outputs import PROBABILITY_OUTPUT
from pipeline.config.user_config import UserConfig
from pipeline.datasets.label_delay import compute_watermark, mask_immature_labels
from pipeline.evaluation.drift import FeatureDistributionCounter
from pipeline.evaluation.report.page import render_evaluation
from pipeline.evaluation.results import Evaluation
from pipeline.evaluation.scored_rows import ScoredRows, get_score_column_name, get_slice_column_name
from pipeline.evaluation.slicing import SliceSpec
from pipeline.export.feature_space_file import read_feature_space
from pipeline.export.model_version import ModelVersion
from pipeline.io.batches import set_column
from pipeline.io.readers.files import InputFile
from pipeline.io.readers.sources import Source
from pipeline.io.reservoir import ReservoirSampler
from pipeline.io.spool import SAMPLE_ROWS, Spool, sample_batches
from pipeline.jobs.scoring_plan import ScoringPlan, plan_scoring, score_sources
from pipeline.validation.drift_checks import add_list_lengths, check_features, summarize_features

_CHECKED_ROW_COUNT = 5000  # estimates a missing rate with a standard error under 0.01


@dataclass(frozen=True)
class EvaluationRequest:
    """What to evaluate.

    Attributes:
        version: The model to evaluate.
        against: A second model, for a paired comparison on the same rows.
        by: The columns to slice the metrics by.
        negative_keep_rate: The fraction of negatives that the rows retain.
    """

    version: ModelVersion
    against: ModelVersion | None
    by: Sequence[str]
    negative_keep_rate: float


def evaluate_model(
    request: EvaluationRequest,
    config: UserConfig,
    sources: Sequence[Source],
    report: Path | None,
    temp_dir: Path | None,
) -> Evaluation:
    """Score `sources` once into a temporary spool, and compute all metrics from that.

    `config.data` and `config.validation` override the model's reader settings and thresholds. If
    `report` is a path, write HTML there.
    """
    if report:
        _validate_report_path(report, sources)
    version = request.version
    versions = [version, request.against] if request.against else [version]
    plan = plan_scoring(versions, config, sources, request.by)
    counter = FeatureDistributionCounter(read_feature_space(version.path, version.card.config))
    sampler = ReservoirSampler(_CHECKED_ROW_COUNT)

    def add_features(batch: pa.RecordBatch) -> None:
        counter.add_batch(batch)
        sampler.add_batch(batch)

    with create_temp_directory(temp_dir) as temp_directory:
        batches = score_sources(plan, sources, add_features)
        rows = Spool.from_batches(temp_directory / "scored", batches)
        if plan.is_labelled:
            results = _compute_labelled_results(rows, plan, request)
        else:
            results = {"rows": rows.row_count, "mean_score": _compute_mean_score(rows)}
    card, sample = version.card, sampler.get_sample()
    settings = card.config.validation.replace(**config.validation.get_explicit_settings())
    summaries = summarize_features(sample, card)
    drifts = counter.compute_drift(card.feature_distributions)
    evaluation = Evaluation.model_validate(
        results
        | {
            "path": version.path,
            "against_path": request.against.path if request.against else None,
            "drift": add_list_lengths(drifts, summaries, card, settings),
            "checks": check_features(
                sample, summaries, card, plan.predictors[0].predict_inputs, settings
            ),
        }
    )
    if report:
        report.parent.mkdir(parents=True, exist_ok=True)
        report.write_text(render_evaluation(evaluation), "utf-8")
    return evaluation


def _compute_mean_score(rows: Spool) -> float:
    column = get_score_column_name(0, PROBABILITY_OUTPUT)
    return sum(batch[column].to_numpy().sum(dtype=float) for batch in rows) / rows.row_count


def _compute_labelled_results(
    rows: Spool, plan: ScoringPlan, request: EvaluationRequest
) -> dict[str, object]:
    """Return the fields of `Evaluation` that need labels. Rewrites the spool `rows` in place."""
    spec = plan.spec
    has_delay = spec.time and any(map(spec.get_delay_seconds, spec.label_names))
    watermark = compute_watermark(rows, Cluster()) if has_delay else None
    slices = {name: _fit_slices(name, rows, plan) for name in request.by}

    def prepare_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
        for name, slice_spec in slices.items():
            column = get_slice_column_name(name)
            batch = set_column(batch, column, slice_spec.assign_slices(batch[column]))
        return mask_immature_labels(batch, spec, watermark)

    rows.rewrite_batches(prepare_batch)
    scored_rows = ScoredRows(rows, spec, request.negative_keep_rate)
    overall = scored_rows.compute_overall_metrics()
    if not overall:
        raise DataError(
            "there is nothing to evaluate: no row has both a weight above 0 and a label whose "
            "attribution window has elapsed"
        )
    slice_metrics = {
        name: scored_rows.compute_slice_metrics(name, slice_spec.names)
        for name, slice_spec in slices.items()
    }
    totals = {"rows": overall.metrics.rows, "mean_score": overall.metrics.mean_score}
    return dict(overall) | totals | {"segments": slice_metrics}


def _fit_slices(name: str, rows: Spool, plan: ScoringPlan) -> SliceSpec:
    """Choose the slices of the column `name` from a sample of `rows`."""
    fraction = rows.get_max_rows_in_budget(SAMPLE_ROWS) / rows.row_count
    column = get_slice_column_name(name)
    sample = sample_batches((batch.select([column]) for batch in rows), fraction, 0)
    return SliceSpec.from_sample(
        name, sample[column].combine_chunks(), _find_feature_spec(name, plan)
    )


def _find_feature_spec(name: str, plan: ScoringPlan) -> FeatureSpec | None:
    """Return how either model parses the column `name`, or None if neither does."""
    if name == plan.spec.time:
        return TimeFeature(date_format=plan.spec.time_format)
    for predictor in plan.predictors:
        if feature := predictor.version.card.config.columns.get(name):
            return feature
    return None


def _validate_report_path(report: Path, sources: Sequence[Source]) -> None:
    """Raise `ConfigError` if `report` is a URL, a directory or one of `sources`."""
    require_local_path(report)
    if report.is_dir():
        raise ConfigError(
            f"--report needs a file name, and {report} is a directory",
            setting="--report",
            path=report,
        )
    identity = str(report.resolve())
    if any(isinstance(source, InputFile) and source.identity == identity for source in sources):
        raise ConfigError(
            f"--report would overwrite {report}, which is an input file",
            setting="--report",
            path=report,
        )
