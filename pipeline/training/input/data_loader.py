"""The training examples: encoded, shuffled on disk, and read in blocks of whole steps."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from pipeline.common.cluster import Cluster
from pipeline.common.concurrency import prefetch_map
from pipeline.features.vocabulary import CountTables
from pipeline.io.spool import MaskedBatch
from pipeline.training.input.batch import Batch
from pipeline.training.input.encoding import BatchEncoder, get_encoded_labels
from pipeline.training.input.feature_dropout import FeatureDropout
from pipeline.training.input.labels import compute_biases_and_task_weights, sum_label_statistics
from pipeline.training.input.shuffle import ShuffledRows, shuffle_to_disk

_DROPOUT_STREAM = 3  # appended to the seed; the shuffle uses 1 and 2
_LIST_ITEMS_PER_VALUE = 4  # this many items of a list cost about as much as one feature value


@dataclass(frozen=True)
class TrainingDataLoader:
    """This worker's training examples, and statistics of all workers' examples.

    Attributes:
        row_count: The number of examples, over all workers.
        row_frequencies: `[R]`, the expected lookups of each embedding row in one epoch.
        values_per_row: The cost of one example, in feature values.
        prior_logits: `[T]`, the logits of the best constant model.
        task_weights: `[T]`, the factor on each task's example weights.
        dropout: Replaces some values in each epoch by those of unseen ids and missing inputs.
    """

    encoder: BatchEncoder
    shuffled_rows: ShuffledRows
    row_count: int
    row_frequencies: np.ndarray
    values_per_row: int
    prior_logits: np.ndarray
    task_weights: np.ndarray
    dropout: FeatureDropout

    def iter_blocks(
        self, epoch: int, step_boundaries: Sequence[int], steps_per_epoch: int
    ) -> Iterator[Batch]:
        """Yield, as tensors, the examples of `epoch` between each two of `step_boundaries`.

        Each worker divides its own rows over the same `steps_per_epoch`, so all finish together.
        """
        local_row_count = self.shuffled_rows.row_count
        row_boundaries = [local_row_count * step // steps_per_epoch for step in step_boundaries]
        encoded_blocks = self.shuffled_rows.iter_batches(epoch, row_boundaries)

        def read_block(first_step: int) -> Batch:
            batch = self.encoder.build_batch(next(encoded_blocks))
            seed = [*self.shuffled_rows.seed, _DROPOUT_STREAM, epoch, first_step]
            lookups = self.dropout.drop_values(
                self.encoder.get_lookups(batch), len(batch.labels), np.random.default_rng(seed)
            )
            weights = batch.weights * self.task_weights
            return batch._replace(lookups=lookups, weights=weights).as_tensors()

        # One thread keeps the blocks in order, and prepares the next while this one trains.
        return prefetch_map(read_block, step_boundaries[:-1], thread_count=1)


def build_data_loader(
    encoder: BatchEncoder,
    batches: Iterable[MaskedBatch],
    estimated_row_count: int,
    value_counts: CountTables,
    temp_directory: Path,
    cluster: Cluster,
) -> TrainingDataLoader:
    """Encode the selected rows of this worker's `batches`, and shuffle them in `temp_directory`.

    All workers of `cluster` must call it. `estimated_row_count` is their total.
    `value_counts` has the count tables from which the vocabularies of `encoder` were built.
    """
    spec, feature_space = encoder.spec, encoder.feature_space
    local_frequencies = np.zeros(feature_space.embedding_row_count, np.int64)
    label_statistics = []

    def iter_encoded_batches() -> Iterator[MaskedBatch]:
        for (encoded, mask), values in prefetch_map(encoder.encode_and_count, batches):
            encoder.accumulate_distinct_frequencies(values, local_frequencies)
            labels, weights = (array.compress(mask, 0) for array in get_encoded_labels(encoded))
            label_statistics.append(sum_label_statistics(labels, weights))
            yield encoded, mask

    shuffled_rows = shuffle_to_disk(
        iter_encoded_batches(),
        estimated_row_count // cluster.worker_count,
        Path(mkdtemp(prefix="examples-", dir=temp_directory)),
        seed=[spec.training.seed, cluster.worker_index],
    )
    row_count = int(cluster.all_reduce_sum(shuffled_rows.row_count))
    row_frequencies = cluster.all_reduce_sum(local_frequencies)
    prior_logits, task_weights = compute_biases_and_task_weights(
        spec, cluster.all_reduce_sum(sum(label_statistics))
    )
    lookups_per_row = int(row_frequencies.sum()) // row_count
    dropout = FeatureDropout.from_frequencies(
        feature_space, value_counts, row_frequencies, row_count
    )
    return TrainingDataLoader(
        encoder=encoder,
        shuffled_rows=shuffled_rows,
        row_count=row_count,
        row_frequencies=row_frequencies + dropout.added_frequencies,
        values_per_row=max(len(feature_space.slots), lookups_per_row // _LIST_ITEMS_PER_VALUE),
        prior_logits=prior_logits,
        task_weights=task_weights,
        dropout=dropout,
    )
