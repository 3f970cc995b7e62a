"""An ablation: train DeepFM, FM alone and the MLP alone on the same split, and compare them."""

import time
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, get_args

from pydantic import BaseModel

from pipeline.common.cluster import Cluster
from pipeline.common.logging import get_logger
from pipeline.common.statistics import Estimate, compute_auc, compute_log_loss
from pipeline.common.temp_directories import create_temp_directory
from pipeline.config.model_card import Metrics, RegressionMetrics
from pipeline.config.outputs import PROBABILITY_OUTPUT
from pipeline.config.sections import Variant
from pipeline.config.user_config import UserConfig
from pipeline.datasets.baseline import BaselineState
from pipeline.datasets.sources import InputSources, read_log
from pipeline.datasets.splits import DatasetSplits, split_dataset
from pipeline.evaluation.metrics import compute_all_metrics
from pipeline.io.batches import collect_weighted_labels
from pipeline.jobs.schema import infer_schema

if TYPE_CHECKING:
    from pipeline.training.preparation import TransformedDataset

logger = get_logger(__name__)

_VARIANT_TITLES = {"deepfm": "DeepFM", "fm": "FM alone", "deep": "the MLP alone"}


class VariantResult(BaseModel):
    """The metrics and costs of one variant. `labels` has each output of a multi-task model."""

    auc: float
    logloss: float
    export_bytes: int
    seconds: float
    labels: dict[str, Metrics | RegressionMetrics]


class VariantDifference(BaseModel):
    """The first variant's metrics minus the second's, with paired 95% confidence intervals."""

    variants: tuple[str, str]
    auc: float
    auc_interval: tuple[float, float]
    logloss: float
    logloss_interval: tuple[float, float]
    verdict: str


class Comparison(BaseModel):
    """The output of `compare --json`. `measured_on` is "test" or "valid"."""

    measured_on: str
    rows: int
    negative_keep_rate: float
    variants: dict[str, VariantResult]
    differences: list[VariantDifference]
    verdict: str


class _EvaluatedVariant(NamedTuple):
    result: VariantResult
    auc: Estimate
    log_loss: Estimate


def compare_variants(inputs: InputSources, config: UserConfig, temp_dir: Path | None) -> Comparison:
    """Train each model variant on `inputs`, and compare them on the test or validation rows."""
    cluster = Cluster()
    with create_temp_directory(temp_dir) as temp_directory:
        log = read_log(inputs.train, config, temp_directory, cluster)
        schema = infer_schema(log, inputs, config)
        splits = split_dataset(log, schema, inputs, BaselineState(), temp_directory, cluster)

        # This imports TensorFlow, which takes seconds, so errors in the input come first.
        from pipeline.training.preparation import transform_dataset

        dataset = transform_dataset(splits, None, temp_directory, cluster)
        variants = {
            variant: _evaluate_variant(variant, dataset, splits, temp_directory / variant)
            for variant in get_args(Variant)
        }
        row_count = sum(map(len, splits.test or splits.valid))

    differences = [
        describe_difference(
            (first, second),
            variants[first].auc - variants[second].auc,
            variants[first].log_loss - variants[second].log_loss,
        )
        for first, second in combinations(variants, 2)
    ]
    deepfm_minus_fm = differences[0]
    low, high = deepfm_minus_fm.auc_interval
    answer = "Yes" if low > 0 else "No" if high < 0 else "Not measurably"
    return Comparison(
        measured_on="test" if splits.test else "valid",
        rows=row_count,
        negative_keep_rate=config.negative_keep_rate,
        variants={name: variant.result for name, variant in variants.items()},
        differences=differences,
        verdict=f"Does the MLP improve on FM? {answer}: {deepfm_minus_fm.verdict}.",
    )


def _evaluate_variant(
    variant: Variant, dataset: TransformedDataset, splits: DatasetSplits, export_directory: Path
) -> _EvaluatedVariant:
    """Train `variant`, score the test or validation rows, and export it to measure its size."""
    from pipeline.export.serving_model import ServingModel
    from pipeline.export.writer import write_saved_model
    from pipeline.training.fitting import fit_model

    logger.info(f"Training {_VARIANT_TITLES[variant]}")
    spec = splits.spec.replace(model=splits.spec.model.replace(variant=variant))
    start_time = time.perf_counter()
    training = fit_model(dataset, spec)
    seconds = time.perf_counter() - start_time

    model = ServingModel.from_trained_model(training.model, spec)
    model = model.with_counter_tables(splits.counters.tables)
    rows = splits.test or splits.valid
    outputs = model.predict_batches(rows)
    labels = collect_weighted_labels(rows, spec.negative_keep_rate)
    auc = compute_auc(labels, outputs[PROBABILITY_OUTPUT])
    log_loss = compute_log_loss(labels, outputs[PROBABILITY_OUTPUT])
    write_saved_model(model, export_directory)
    export_files = (path for path in export_directory.rglob("*") if path.is_file())
    result = VariantResult(
        auc=auc.value,
        logloss=log_loss.value,
        export_bytes=sum(file.stat().st_size for file in export_files),
        seconds=seconds,
        labels=compute_all_metrics(rows, outputs, spec, spec.negative_keep_rate).labels,
    )
    return _EvaluatedVariant(result, auc, log_loss)


def describe_difference(
    variants: tuple[str, str], auc_delta: Estimate, log_loss_delta: Estimate
) -> VariantDifference:
    """Return the paired differences of two `variants`, with a verdict from the AUC's interval."""
    first, second = (_VARIANT_TITLES[variant] for variant in variants)
    low, high = auc_delta.interval
    if low <= 0 <= high:
        verdict = f"the AUC difference between {first} and {second} is not significant"
    else:
        better, worse = (first, second) if low > 0 else (second, first)
        verdict = f"{better} ranks better than {worse}"
    return VariantDifference(
        variants=variants,
        auc=auc_delta.value,
        auc_interval=auc_delta.interval,
        logloss=log_loss_delta.value,
        logloss_interval=log_loss_delta.interval,
        verdict=verdict,
    )
