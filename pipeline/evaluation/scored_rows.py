"""Metrics of examples that were scored and spooled to disk: overall, and by slice."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import PROBABILITY_OUTPUT, list_label_outputs
from pipeline.evaluation.metrics import collect_labels_by_output
from pipeline.evaluation.results import ComparedMetrics, SliceMetrics
from pipeline.evaluation.streaming_metrics import (
    OutputMetrics,
    ScoredBatch,
    compute_streaming_metrics,
)
from pipeline.io.batches import GROUP_COLUMN, collect_weighted_labels

_MODEL_INDICES = 0, 1  # the evaluated model, and the baseline

type _RecordBatchReader = Callable[[], Iterable[pa.RecordBatch]]  # each call starts a pass


def get_score_column_name(model_index: int, output: str) -> str:
    """Return the name of the internal column with one model's predictions of `output`.

    `model_index` is 0 for the evaluated model, and 1 for the baseline.
    """
    return f"\x1escore {model_index} {output}"


def get_slice_column_name(name: str) -> str:
    """Return the name of the internal column with each example's slice of the column `name`."""
    return f"\x1esegment {name}"


@dataclass(frozen=True)
class ScoredRows:
    """Examples with their label, score and slice columns. `batches` is read several times."""

    batches: Iterable[pa.RecordBatch]
    spec: ModelSpec
    negative_keep_rate: float

    def compute_overall_metrics(self) -> ComparedMetrics | None:
        """Return the metrics of all examples, or None if no labelled example has weight."""
        return self._compute_metrics(lambda: self.batches)

    def compute_slice_metrics(self, column: str, names: list[str]) -> list[SliceMetrics]:
        """Return the metrics of each non-empty slice of `column`. `names` has each slice's name."""
        slices = []
        for slice_index, name in enumerate(names):
            metrics = self._compute_metrics(partial(self._read_slice, column, slice_index))
            if metrics:
                slices.append(SliceMetrics(name=name, **dict(metrics)))
        return slices

    def _read_slice(self, column: str, slice_index: int) -> Iterator[pa.RecordBatch]:
        """Yield the examples in one slice of `column`, without groups: slices have no GAUC."""
        for batch in self.batches:
            mask = batch[get_slice_column_name(column)].to_numpy() == slice_index
            names = [name for name in batch.schema.names if name != GROUP_COLUMN]
            yield batch.select(names).filter(mask)

    def _compute_metrics(self, read_batches: _RecordBatchReader) -> ComparedMetrics | None:
        """Return the main label's metrics, with those of each multi-task output under `labels`."""

        def compute_output_metrics(output: str) -> OutputMetrics | None:
            return compute_streaming_metrics(partial(self._read_output, read_batches, output))

        main = compute_output_metrics(PROBABILITY_OUTPUT)
        if main is None:
            return None
        result = ComparedMetrics.model_validate(
            {
                "metrics": main.models[0],
                "against": main.models[1] if len(main.models) > 1 else None,
                "difference": main.difference,
            }
        )
        for output in list_label_outputs(self.spec):
            output_metrics = compute_output_metrics(output)
            if output_metrics is None:
                continue
            result.metrics.labels[output] = output_metrics.models[0]
            if result.against and len(output_metrics.models) > 1:
                result.against.labels[output] = output_metrics.models[1]
            if result.difference and output_metrics.difference:
                result.difference.labels[output] = output_metrics.difference
        return result

    def _read_output(self, read_batches: _RecordBatchReader, output: str) -> Iterator[ScoredBatch]:
        """Yield the targets of `output`, with the predictions of each model that has it."""
        score_columns = [get_score_column_name(index, output) for index in _MODEL_INDICES]
        for batch in read_batches():
            if not len(batch):
                continue
            model_scores = [
                batch[name].to_numpy() for name in score_columns if name in batch.schema.names
            ]
            if output == PROBABILITY_OUTPUT:
                targets = collect_weighted_labels([batch], self.negative_keep_rate)
                yield ScoredBatch(targets, model_scores)
                continue
            labels_by_output = collect_labels_by_output([batch], self.spec, self.negative_keep_rate)
            if output in labels_by_output:
                mask, targets = labels_by_output[output]
                yield ScoredBatch(targets, [scores[mask] for scores in model_scores])
